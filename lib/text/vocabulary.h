#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace finetune {

// A tokenizer as lists, for programs that bring their own algorithm.
struct Vocabulary {
  // SentencePiece's numbers.
  enum class Kind : int32_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

  // By id.
  std::vector<std::string> pieces;
  std::vector<Kind> kinds;
  std::vector<float> scores;  // of two pairs, the one that makes the higher score merges first

  bool byte_level = false;
  std::vector<std::string> merges;  // "left right"; byte-level only
  std::vector<std::string> splits;  // byte-level only: the pre-tokenizer's regular expressions, "Digits" or "ByteLevel"
  bool whole_words = false;         // a word that is a piece is taken as one, whatever the merges would make
  bool adds_space = false;          // before a text; never byte-level
  std::map<std::string, int32_t> named_ids;  // "bos_token" and the like
  std::optional<std::string> chat_template;
};

// Filled up to `size` with unused pieces. The folder's tokenizer is one that load_tokenizer takes.
Vocabulary read_vocabulary(const fs::path& folder, int64_t size);

}  // namespace finetune
