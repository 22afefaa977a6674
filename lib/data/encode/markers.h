#pragma once

#include "data/encode/encoder.h"

namespace finetune {

// BOS and EOS, which a row has once, whether or not its text has its own.
class Markers {
 public:
  using Ids = std::vector<int32_t>;

  // A tokenizer without an EOS is an InputError.
  explicit Markers(const Recipe& recipe);

  int32_t eos() const { return eos_; }
  bool has_opening() const { return !opening_.empty(); }
  // The ids after one BOS, if the tokenizer adds that. An EOS that it adds is left out.
  Encoded opened(std::span<const int32_t> ids) const;
  // With any white space behind it.
  void remove_final_eos(Encoded& text) const;

 private:
  const Tokenizer& tokenizer_;
  int32_t eos_ = 0;
  Ids opening_;
};

}  // namespace finetune
