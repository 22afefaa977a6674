finetune_library(telemetry PUBLIC finetune_base PRIVATE PkgConfig::microhttpd ${CMAKE_DL_LIBS})
finetune_backend_sources(finetune_telemetry)
