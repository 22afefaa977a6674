finetune_library(dist PUBLIC finetune_base aten PRIVATE ${CMAKE_DL_LIBS})
finetune_backend_sources(finetune_dist)
