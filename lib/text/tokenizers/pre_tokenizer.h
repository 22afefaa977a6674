#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace finetune::tokenizers {

// Words that are not empty, laid end to end.
struct Words {
  std::string text;
  std::vector<size_t> ends;
  bool opens_text = false;  // the first word starts where the whole text does

  size_t size() const { return ends.size(); }
  std::string_view operator[](size_t index) const {
    const size_t begin = index == 0 ? 0 : ends[index - 1];
    return std::string_view(text).substr(begin, ends[index] - begin);
  }
  void add(std::string_view word) {
    if (!word.empty()) ends.push_back(text.append(word).size());
  }
};

// Cuts text into the words that merges stay within, spelled as the vocabulary spells them.
class PreTokenizer {
 public:
  // Adds what becomes of one word.
  using Step = std::function<void(std::string_view word, bool opens_text, Words& out)>;

  explicit PreTokenizer(const Json& description);
  Words operator()(std::string_view text, bool opens_text) const;
  bool byte_level() const { return byte_level_; }

 private:
  void add_byte_level(const Json& step);
  void add_metaspace(const Json& step);

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace finetune::tokenizers
