# finetune_host_kernels(TARGET TYPE): the kernels built for the host. Tests run them; a CPU build only links them.
function(finetune_host_kernels target type)
  set(host ${PROJECT_SOURCE_DIR}/kernels/host)
  add_library(${target} ${type} ${host}/kernels.cpp ${host}/fibers.cpp)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${host})
  target_compile_options(${target} PRIVATE -O1 -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas -Wno-psabi)
  target_link_libraries(${target} PRIVATE finetune_warnings)
endfunction()

if(FINETUNE_BACKEND STREQUAL cuda)
  # CMake knows nvcc's flag for C++20 only from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  file(GLOB sources CONFIGURE_DEPENDS *.cu)
  file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cu)
  add_library(finetune_hopper_kernels OBJECT ${hopper_sources})
  add_library(finetune_kernels STATIC ${sources} $<TARGET_OBJECTS:finetune_hopper_kernels>)
  # These run only on an H100 or its kin, and use instructions that no other card has, earlier or later.
  set_target_properties(finetune_hopper_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(finetune_hopper_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  foreach(target IN ITEMS finetune_kernels finetune_hopper_kernels)
    target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
    target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all
                           "$<$<BOOL:${FINETUNE_WERROR}>:--Werror=all-warnings>")
    # Profilers show source lines with -lineinfo. It triples the kernels' size, so only a build for one card has it.
    if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES ";")
      target_compile_options(${target} PRIVATE -lineinfo)
    endif()
  endforeach()
else()
  finetune_host_kernels(finetune_kernels STATIC)
endif()
