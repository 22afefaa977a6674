finetune_library(data PUBLIC finetune_base finetune_text PRIVATE finetune_hub OpenSSL::Crypto ZLIB::ZLIB)

include(Arrow)
if(TARGET arrow)
  target_sources(finetune_data PRIVATE read/arrow/reader.cpp)
  target_link_libraries(finetune_data PRIVATE arrow)
else()
  target_sources(finetune_data PRIVATE read/arrow/absent.cpp)
endif()
