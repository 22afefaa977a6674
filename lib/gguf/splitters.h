#pragma once

#include <string>
#include <vector>

namespace finetune {

// A pre-tokenizer of byte-level BPE, which splits a text into words. GGUF has only its name, in tokenizer.ggml.pre.
struct GgufSplitter {
  std::vector<std::string> names;   // the export writes the first
  std::vector<std::string> splits;  // as in Vocabulary
  bool whole_words = false;         // llama.cpp then also adds BOS, unless the file says otherwise
};

const std::vector<GgufSplitter>& gguf_splitters();

}  // namespace finetune
