finetune_library(base PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
                 PRIVATE OpenSSL::Crypto PkgConfig::onig PkgConfig::utf8proc)
