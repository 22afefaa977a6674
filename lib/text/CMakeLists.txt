finetune_library(text PUBLIC finetune_base PRIVATE finetune_hub PkgConfig::sentencepiece)
