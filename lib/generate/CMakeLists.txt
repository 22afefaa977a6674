finetune_library(generate PUBLIC finetune_run)
