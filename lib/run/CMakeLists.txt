finetune_library(run PUBLIC finetune_engine finetune_hub)
