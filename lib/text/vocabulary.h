#pragma once

#include <map>

#include "base/files.h"

namespace finetune {

// A tokenizer's data, for export to programs that have their own implementation, such as llama.cpp.
struct Vocabulary {
  // SentencePiece's numbers.
  enum class Kind : int32_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

  // By id.
  std::vector<std::string> pieces;
  std::vector<Kind> kinds;
  std::vector<float> scores;  // the pair that makes the piece with the highest score merges first

  bool byte_level = false;
  std::vector<std::string> merges;  // "left right"; byte-level only
  std::vector<std::string> splits;  // byte-level only: the pre-tokenizer's regular expressions, "Digits" or "ByteLevel"
  bool whole_words = false;         // ignore_merges: a word in the vocabulary is one token
  bool adds_space = false;          // before a text; never byte-level
  std::map<std::string, int32_t> named_ids;  // "bos_token" and the like
  std::optional<std::string> chat_template;
};

// Padded to `size` with unused pieces. load_tokenizer must already have accepted the folder.
Vocabulary read_vocabulary(const fs::path& folder, int64_t size);

}  // namespace finetune
