#pragma once

#include "text/tokenizer.h"
#include "text/tokenizers/settings.h"

namespace finetune::tokenizers {

// Flattens a stage of tokenizer.json. A `Sequence` lists its steps under `key`, and null has no steps.
std::vector<const Json*> list_steps(const Json& stage, const char* key);
[[noreturn]] void refuse_step(std::string_view stage, const Json& step);

// The byte of a byte-fallback token such as "<0x0A>".
std::optional<char> read_fallback_token(std::string_view token);

// Non-empty words, stored end to end.
struct Words {
  std::string text;
  std::vector<size_t> ends;
  bool opens_text = false;  // the first word starts where the whole text does

  size_t size() const { return ends.size(); }
  std::string_view operator[](size_t index) const {
    return Span{index == 0 ? 0 : ends[index - 1], ends[index]}.of(text);
  }
  void add(std::string_view word) {
    if (!word.empty()) ends.push_back(text.append(word).size());
  }
};

// The stages of tokenizer.json around its BPE model: the normalizer, the pre-tokenizer and the decoder.
// Texts must be valid UTF-8.
class Pipeline {
 public:
  explicit Pipeline(const Json& file);

  std::string normalize(std::string_view text) const;
  // Cuts text into the words that merges stay within, spelled as in the vocabulary.
  Words pre_tokenize(std::string_view text, bool opens_text) const;
  // Whether the vocabulary spells every byte as one visible character: a space is "Ġ".
  bool byte_level() const { return encodes_byte_level_; }

  std::string decode(std::vector<std::string> tokens) const;
  TokenBytes token_bytes(const std::string& token) const;

 private:
  void add_pre_tokenizer(const Json& step);
  void add_byte_level(const Json& step);
  void add_metaspace(const Json& step);

  std::vector<std::function<std::string(std::string_view)>> normalizers_;
  std::vector<std::function<void(std::string_view word, bool opens_text, Words& out)>> pre_tokenizers_;
  std::vector<std::function<void(std::vector<std::string>&)>> decoders_;
  bool encodes_byte_level_ = false;
  bool decodes_byte_level_ = false;
  bool decodes_fallback_ = false;
};

}  // namespace finetune::tokenizers
