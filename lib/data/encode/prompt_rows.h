#pragma once

#include "data/encode/encoder.h"

// Rows for training on rewards. An example is the prompt, followed by one label that stands for the answer to come.
namespace finetune {

// What rewards may ask of the row. It is its example's Tag::text.
struct PromptRow {
  OrderedJson cells;                  // by column
  std::optional<std::string> target;  // the output feature, or a conversation's last answer
  OrderedJson turns;                  // of the prompt, if it is a conversation

  static PromptRow of(const Examples& examples, int64_t row);
};

inline std::span<const int32_t> prompt_of(const Example& example) {
  return example.input_ids.first(example.input_ids.size() - 1);
}

RowEncoder prompt_row_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices);

}  // namespace finetune
