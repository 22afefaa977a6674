# LibTorch, from a wheel's torch folder or an unpacked LibTorch on CMAKE_PREFIX_PATH, and CUDA where there is a toolkit.
# TorchConfig.cmake is not used: it demands a toolkit even for a CPU build, and overrides the CUDA flags.

find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(TORCH_C10_LIBRARY c10 REQUIRED)
find_library(TORCH_CUDA_LIBRARY torch_cuda)
find_library(TORCH_C10_CUDA_LIBRARY c10_cuda)
cmake_path(GET TORCH_CPU_LIBRARY PARENT_PATH TORCH_LIBRARY_DIR)
find_library(TORCH_OPENMP_LIBRARY NAMES libgomp.so.1 gomp HINTS ${TORCH_LIBRARY_DIR})

# LibTorch's include folder has its own fmt, without a library. A link earlier on the include path selects our fmt.
find_path(FMT_INCLUDE_DIR fmt/core.h NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH HINTS ${fmt_DIR}/../../../include REQUIRED)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${FMT_INCLUDE_DIR}/fmt ${PROJECT_BINARY_DIR}/include/fmt SYMBOLIC)

# aten: tensors on any device, without CUDA's headers.
add_library(aten INTERFACE IMPORTED)
target_include_directories(aten INTERFACE ${PROJECT_BINARY_DIR}/include ${TORCH_INCLUDE_DIR}
                                          ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(aten INTERFACE USE_DISTRIBUTED AT_PER_OPERATOR_HEADERS)
target_link_libraries(aten INTERFACE ${TORCH_CPU_LIBRARY} ${TORCH_C10_LIBRARY})

# A wheel brings its own CUDA libraries, and the program must load those that LibTorch loads.
set(wheels ${TORCH_LIBRARY_DIR}/../../nvidia)
cmake_path(NORMAL_PATH wheels)
file(GLOB TORCH_WHEEL_LIBRARY_DIRS ${wheels}/*/lib)
list(APPEND CMAKE_BUILD_RPATH ${TORCH_WHEEL_LIBRARY_DIRS})
# Unlike a RUNPATH, an RPATH also serves what those libraries open later, such as NVRTC's built-ins for cuDNN.
target_link_options(aten INTERFACE LINKER:--disable-new-dtags)

include(CheckLanguage)
option(FINETUNE_CUDA "Build for NVIDIA GPUs when the CUDA toolkit is found" ON)
if(FINETUNE_CUDA)
  check_language(CUDA)
endif()

if(FINETUNE_CUDA AND CMAKE_CUDA_COMPILER AND TORCH_CUDA_LIBRARY)
  set(FINETUNE_BACKEND cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Native code for each architecture that the toolkit knows (Blackwell needs CUDA 12.8), and PTX for later cards.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
    foreach(architecture IN ITEMS 75 80 86 89 90 100 120)
      if(known MATCHES "sm_${architecture}\n")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
        set(newest ${architecture})
      endif()
    endforeach()
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${wheels}/nccl/include ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)

  # aten_cuda: for the few sources that name CUDA. LibTorch registers its GPU ops on loading, hence --no-as-needed.
  # cuBLAS fails beside another release's cuBLASLt. With both linked, one search path finds the two.
  add_library(aten_cuda INTERFACE IMPORTED)
  target_include_directories(aten_cuda INTERFACE ${NCCL_INCLUDE_DIR})
  target_compile_definitions(aten_cuda INTERFACE USE_C10D_NCCL)
  set(libraries "-Wl,--push-state,--no-as-needed" ${TORCH_CUDA_LIBRARY} ${CUDA_cublas_LIBRARY} "-Wl,--pop-state"
                ${TORCH_C10_CUDA_LIBRARY} CUDA::cublasLt CUDA::cudart)
  target_link_libraries(aten_cuda INTERFACE aten "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:WITHOUT_TORCH_CUDA>>>:${libraries}>")
  message(STATUS "Building for CUDA ${CUDAToolkit_VERSION}, architectures ${CMAKE_CUDA_ARCHITECTURES}")
else()
  set(FINETUNE_BACKEND cpu)
  message(STATUS "Building for the CPU only: that was asked for, or the CUDA toolkit or a CUDA LibTorch is missing")
endif()

# Adds this folder's cuda/ or cpu/ sources, so that no other source needs conditional compilation.
function(finetune_backend_sources target)
  finetune_folder_unit(${target} ${FINETUNE_BACKEND} ${FINETUNE_BACKEND}/*.cpp)
  if(FINETUNE_BACKEND STREQUAL cuda)
    target_link_libraries(${target} PRIVATE aten_cuda)
  endif()
endfunction()
