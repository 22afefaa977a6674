#pragma once

#include "data/encode/raw_rows.h"

// Finds a row's pictures, and puts their tokens among the row's.
namespace finetune {

// prompt.image_columns; by default, the usual columns beside a column of conversations.
std::vector<Table::Column> picture_columns(const Config& config);

// Reads the pictures' sources from those columns.
class PictureCells {
 public:
  explicit PictureCells(const RawRows& raw);

  // Null if the table has no column of pictures. Otherwise a list, which may be empty.
  OrderedJson sources(int64_t row) const;
  // Where the row's relative paths start.
  fs::path folder(int64_t row) const;

 private:
  const Table& table_;
  std::vector<std::string> columns_;
  bool optional_;  // a row may leave a column empty
};

// One row's pictures, read and checked.
class RowPictures {
 public:
  RowPictures(const Recipe& recipe, const std::vector<OrderedJson>& sources, const fs::path& folder);

  bool empty() const { return pictures_.empty(); }
  // What replaces the marks that a chat template writes; and what replaces <image> in a plain prompt.
  PictureTexts in_chat() const;
  PictureTexts in_plain_text() const;
  int64_t tokens_in_plain_text() const;
  // Turns the placeholders among the row's ids into the pictures' own tokens.
  void place(Encoded& row) const;

 private:
  const Recipe& recipe_;
  Pictures pictures_;
};

// The id that Transformers gives every token of a picture.
int32_t placeholder_id(const PictureProcessor& processor, const Tokenizer& tokenizer);

}  // namespace finetune
