finetune_library(config PUBLIC finetune_base PRIVATE PkgConfig::yaml)
