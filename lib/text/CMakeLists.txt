finetune_library(text PUBLIC finetune_base PRIVATE PkgConfig::pcre2 PkgConfig::sentencepiece)

file(GLOB parts CONFIGURE_DEPENDS chat/*.cpp jinja/*.cpp tokenizers/*.cpp)
target_sources(finetune_text PRIVATE ${parts})
