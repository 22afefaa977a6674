finetune_library(hub PUBLIC finetune_base PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::yaml)
