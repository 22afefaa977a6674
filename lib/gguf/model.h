#pragma once

#include "gguf/counterparts.h"
#include "gguf/reader.h"

namespace finetune {

// A GGUF model in Transformers' terms. A key, a tensor or a type that we cannot follow is an InputError that names it.
struct GgufModel {
  GgufModel(const std::vector<GgufPart>& parts, GgufContents contents);

  std::string digest_of_keys;  // of the architecture's, as the file has them
  GgufHeader header;           // under llama.cpp's names. Only the tokenizer's keys and the general ones are left
  Json config;                 // config.json, without the tokens' ids
  std::map<std::string, Counterpart> counterparts;  // by Transformers' names
};

}  // namespace finetune
