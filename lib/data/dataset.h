#pragma once

#include <ctime>

#include "base/files.h"
#include "config/config.h"
#include "data/examples.h"
#include "data/pictures.h"
#include "hub/hub.h"
#include "text/conversation.h"

namespace finetune {

// What tokenising needs to know about the model.
struct ModelText {
  fs::path folder;  // holds the tokenizer, which rows that are already tokenised do not need
  int64_t vocabulary_size;
  int64_t context_length;
  std::time_t date = std::time(nullptr);  // some chat templates print it, so a resumed run passes its first start
  // Gets the pictures of every row that is tokenised.
  std::shared_ptr<PictureSet> pictures = std::make_shared<PictureSet>();
};

// What the tokens were made from. The same rows and recipe give the same tokens, within one release.
struct Provenance {
  std::string rows;    // a hash of the rows as they were read
  std::string recipe;  // a hash of the tokenizer and the chat template
  std::string split;   // a hash of which rows went to which split
  bool drawn = false;  // preprocessing.split drew the splits; the data did not supply them
};

struct Splits {
  Examples training;
  Examples validation;  // may be empty
  Examples test;        // may be empty
  Provenance provenance;
  fs::file_time_type modified = fs::file_time_type::min();  // the latest of the files' times
  std::optional<ChatConfig> implied_chat;  // set if the rows are conversations but the config does not say so

  Pictures pictures_in(const PictureSet& known) const;  // each once
};

// Reads, samples, splits and tokenises the config's data, reporting what it dropped or cut.
Splits load_splits(const Config& config, const ModelText& model);

struct NumberedExamples {
  Examples examples;
  std::vector<int64_t> rows;  // each example's place among the files' rows, from 0; dropped rows leave gaps
};

// The first `limit` rows in file order, with no sampling or splitting. With `only`, the rows that are given for that
// split. A mixture gives `limit` rows of each dataset, numbered within the dataset.
NumberedExamples load_rows(const Config& config, const ModelText& model, std::optional<int64_t> limit,
                           std::optional<Part> only = {});

// The training rows that an epoch may draw: all but those of a dataset whose weight is 0.
RowList rows_in_training(const Config& config, const Examples& training);

}  // namespace finetune
