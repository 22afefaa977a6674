finetune_library(serve PUBLIC finetune_evaluate PRIVATE httplib)
