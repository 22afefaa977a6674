finetune_library(telemetry PUBLIC finetune_base PRIVATE httplib ${CMAKE_DL_LIBS})
finetune_backend_sources(finetune_telemetry)
