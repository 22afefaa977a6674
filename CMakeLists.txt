cmake_minimum_required(VERSION 3.22)
project(finetune VERSION 0.1.0 LANGUAGES CXX)

option(FINETUNE_TESTS "Build the tests" ON)
option(FINETUNE_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/scripts/cmake)
include(Targets)
include(Dependencies)
include(LibTorch)
include(XGrammar)

# Each folder may use only those before it.
foreach(folder IN ITEMS lib/base lib/config lib/hub lib/text lib/picture lib/data lib/grammar lib/score lib/report
                        lib/track lib/telemetry kernels lib/arch lib/gguf lib/starter lib/simd lib/ops lib/dist
                        lib/weights lib/vision lib/adapter lib/model lib/engine lib/run lib/generate lib/objective
                        lib/train lib/evaluate lib/export lib/serve lib/sweep apps/finetune)
  add_subdirectory(${folder})
endforeach()

include(Install)

if(FINETUNE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
