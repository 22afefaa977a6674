finetune_library(grammar PUBLIC finetune_data PRIVATE xgrammar)
