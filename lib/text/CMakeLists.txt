finetune_library(text PUBLIC finetune_base PRIVATE PkgConfig::pcre2 PkgConfig::sentencepiece)
