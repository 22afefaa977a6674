finetune_library(ops PUBLIC finetune_base finetune_simd PRIVATE ${TORCH_OPENMP_LIBRARY})
finetune_backend_sources(finetune_ops)
# at::parallel_for is OpenMP, inlined. The references' own loops need -O3 to vectorise.
target_compile_options(finetune_ops PRIVATE -fopenmp -O3 -ffp-contract=off)
