finetune_library(dist PUBLIC finetune_base aten PRIVATE ${CMAKE_DL_LIBS})
finetune_backend_sources(finetune_dist)
# LibTorch's include folder has its own, newer fmt, which hides the system's and comes without a library.
target_compile_definitions(finetune_dist PUBLIC FMT_HEADER_ONLY)
