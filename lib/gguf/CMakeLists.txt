finetune_library(gguf PUBLIC finetune_arch finetune_hub)
