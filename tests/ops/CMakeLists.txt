# The host kernels are linked as objects, in place of the CUDA kernels. The sanitizers catch stray or misaligned
# accesses.
set(sanitizers -fsanitize=address,alignment,bounds,shift -fno-sanitize-recover=all)
finetune_host_kernels(host_kernels OBJECT)
target_sources(host_kernels PRIVATE sanitizer_options.cpp)
target_compile_options(host_kernels PRIVATE ${sanitizers})
target_link_options(host_kernels PUBLIC ${sanitizers})

finetune_test(ops host_kernels finetune_ops)
# These tests use every core. Two at once take 20 times as long, since OpenMP's threads spin while they wait.
set_tests_properties(ops PROPERTIES RUN_SERIAL ON)

# Tests the CPU's kernels for other instruction sets too. Any x86 processor that runs the tests is assumed to have AVX2.
function(finetune_simd_test name variable)
  add_test(NAME simd_${name} COMMAND test_ops [simd])
  set_tests_properties(simd_${name} PROPERTIES ENVIRONMENT ${variable} RUN_SERIAL ON)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  finetune_simd_test(generic ATEN_CPU_CAPABILITY=default)
  finetune_simd_test(avx2 ATEN_CPU_CAPABILITY=avx2)
  finetune_simd_test(without_amx ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16)
endif()
