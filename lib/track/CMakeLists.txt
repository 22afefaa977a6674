finetune_library(track PUBLIC finetune_report PRIVATE finetune_config CURL::libcurl)
