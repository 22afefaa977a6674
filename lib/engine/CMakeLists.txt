finetune_library(engine PUBLIC finetune_model)
