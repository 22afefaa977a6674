finetune_library(report PUBLIC finetune_score)
