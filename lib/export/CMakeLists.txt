finetune_library(export PUBLIC finetune_run)
