#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <vector>

#include "base/files.h"
#include "config/config.h"
#include "data/examples.h"
#include "hub/splits.h"
#include "text/conversation.h"

namespace finetune {

// What the data must suit.
struct ModelText {
  fs::path folder;  // holds the tokenizer, which rows that are already tokenised do not need
  int64_t vocabulary_size;
  int64_t context_length;
  std::time_t date = std::time(nullptr);  // some chat templates print it, so a resumed run passes its first start
};

// From the folder's config.json.
ModelText read_model_text(const fs::path& folder, const std::vector<std::string>& new_tokens = {});

// What tokens were made from. With the same rows and recipe, only another release gives others.
struct Provenance {
  std::string rows;    // a hash of the rows as they were read
  std::string recipe;  // one of the tokenizer and the chat template
  std::string split;   // one of which rows went to which set
  bool drawn = false;  // the sets are of the config's making, not the data's own
};

struct Splits {
  Examples training;
  Examples validation;  // may be empty
  Examples test;        // may be empty
  Provenance provenance;
  fs::file_time_type modified = fs::file_time_type::min();  // the latest of the files' times
  std::optional<ChatConfig> implied_chat;  // if the rows proved to be conversations, though the config does not say so
};

// Reads, samples, splits and tokenises the config's data, reporting what it dropped or cut.
Splits load_splits(const Config& config, const ModelText& model);

struct NumberedExamples {
  Examples examples;
  std::vector<int64_t> rows;  // each example's place among the files' rows, from 0; dropped rows leave gaps
};

// The first rows, or all, in file order, with no sampling or splitting. With `only`, those of that given set.
// Of a mixture, that many of each dataset, numbered within it.
NumberedExamples load_rows(const Config& config, const ModelText& model, std::optional<int64_t> limit,
                           std::optional<Part> only = {});

// The training rows that an epoch may draw: all but those of a dataset whose weight is 0.
RowList rows_in_training(const Config& config, const Examples& training);

}  // namespace finetune
