# Written for CUDA 13's headers. Without them, the tests that need the simulator skip.
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${NCCL_INCLUDE_DIR}/../../cudnn/include ${CUDAToolkit_INCLUDE_DIRS})
if(NOT FINETUNE_BACKEND STREQUAL cuda OR NOT CUDAToolkit_VERSION_MAJOR EQUAL 13 OR NOT CUDNN_INCLUDE_DIR)
  return()
endif()

# Hidden, as the host's stand-ins have the names of CUDA's own types and of the product's launchers.
add_library(simulated_kernels OBJECT host_kernels.cpp ${PROJECT_SOURCE_DIR}/kernels/host/fibers.cpp)
target_include_directories(simulated_kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/host)
target_compile_options(simulated_kernels PRIVATE -O1 -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas -Wno-psabi)
target_link_libraries(simulated_kernels PRIVATE finetune_warnings)
set_target_properties(simulated_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# The library has the driver's name, and a link with NVML's name, so that dlopen finds the simulator too.
add_library(simulated_gpu SHARED aten.cpp aten_libraries.cpp attention.cpp cublas.cpp device.cpp launches.cpp memory.cpp
                                 nccl.cpp simulator.cpp streams.cpp)
target_include_directories(simulated_gpu SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
target_compile_options(simulated_gpu PRIVATE -O1 -fno-strict-aliasing)
target_link_libraries(simulated_gpu PRIVATE simulated_kernels aten ${TORCH_C10_CUDA_LIBRARY} CUDA::cudart fmt::fmt
                                            ${CMAKE_DL_LIBS} finetune_warnings)
set_target_properties(simulated_gpu PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
file(CREATE_LINK libcuda.so.1 ${CMAKE_CURRENT_BINARY_DIR}/libnvidia-ml.so.1 SYMBOLIC)
