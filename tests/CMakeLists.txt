find_package(Catch2 2 REQUIRED)

add_library(test_support STATIC support/main.cpp support/scratch.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC CATCH_CONFIG_FAST_COMPILE
                                        PRIVATE FINETUNE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Tests spend their time in the libraries, so their own code is compiled quickly rather than well.
target_compile_options(test_support PUBLIC -O0)
target_link_libraries(test_support PUBLIC Catch2::Catch2 finetune_base finetune_warnings)

# finetune_test(NAME target...): the program test_NAME, from this folder's test_*.cpp as one unit.
function(finetune_test name)
  file(GLOB sources CONFIGURE_DEPENDS test_*.cpp)
  add_executable(test_${name} ${sources})
  set_target_properties(test_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(test_${name} PRIVATE test_support ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM folders REPLACE "/CMakeLists.txt$" "")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
