#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer.h"

namespace finetune::tokenizers {

// A token that is cut out of the text whole, before the rest is encoded.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // sought in the normalised text
  bool single_word = false;  // only between word boundaries
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
};

// An added token, or the plain text between two.
struct Segment {
  Span bytes;  // without the white space that a token swallowed
  std::optional<int32_t> id;
};

// Finds added tokens: the leftmost first, and the longest of those.
class AddedTokenFinder {
 public:
  void add(AddedToken token);
  std::vector<Segment> split(std::string_view text) const;

 private:
  const AddedToken* longest_at(std::string_view text) const;

  std::bitset<256> first_bytes_;
  std::unordered_map<size_t, size_t> children_;    // a trie: node * 256 + byte gives the next node; the root is 0
  std::unordered_map<size_t, AddedToken> tokens_;  // by the node at which they end
};

}  // namespace finetune::tokenizers
