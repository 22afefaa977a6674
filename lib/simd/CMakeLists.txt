finetune_library(simd PUBLIC finetune_kernels aten)

# Compiles isa/table.cpp for one instruction set. Only explicit multiply-adds are fused, so dequantising stays exact.
function(finetune_instructions namespace table)
  add_library(finetune_${namespace} OBJECT isa/table.cpp)
  target_include_directories(finetune_${namespace} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/lib)
  target_compile_definitions(finetune_${namespace} PRIVATE ISA=${namespace} ISA_TABLE=${table})
  target_compile_options(finetune_${namespace} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(finetune_${namespace} PRIVATE aten finetune_warnings)
  target_sources(finetune_simd PRIVATE $<TARGET_OBJECTS:finetune_${namespace}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  finetune_instructions(avx512 kAvx512 -march=x86-64-v4)
  finetune_instructions(avx2 kAvx2 -march=x86-64-v3)
endif()
finetune_instructions(generic kGeneric)
