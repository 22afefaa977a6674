finetune_library(config PUBLIC finetune_base PRIVATE PkgConfig::yaml)
target_compile_options(finetune_config PRIVATE -O1)  # quicker to compile, and never hot
