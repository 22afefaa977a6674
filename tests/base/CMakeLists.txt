finetune_test(base finetune_base)
