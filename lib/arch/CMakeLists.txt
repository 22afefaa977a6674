finetune_library(arch PUBLIC finetune_config)
