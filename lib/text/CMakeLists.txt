finetune_library(text PUBLIC finetune_base PRIVATE PkgConfig::sentencepiece)
