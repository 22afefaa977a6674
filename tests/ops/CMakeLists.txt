# Linked as objects, these take the place of the CUDA kernels. The sanitizers catch a stray or misaligned access.
set(sanitizers -fsanitize=address,alignment,bounds,shift -fno-sanitize-recover=all)
finetune_host_kernels(host_kernels OBJECT)
target_sources(host_kernels PRIVATE sanitizer_options.cpp)
target_compile_options(host_kernels PRIVATE ${sanitizers})
target_link_options(host_kernels PUBLIC ${sanitizers})

finetune_test(ops host_kernels finetune_ops)
