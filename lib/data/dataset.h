#pragma once

#include <cstdint>

#include "base/files.h"
#include "config/config.h"
#include "data/examples.h"

namespace finetune {

// What the data must suit.
struct ModelText {
  fs::path folder;  // holds the tokenizer, which rows that are already tokenised do not need
  int64_t vocabulary_size;
  int64_t context_length;
};

struct Splits {
  Examples training;
  Examples validation;  // may be empty
  Examples test;        // may be empty
};

// Reads, samples, splits and tokenises the config's data, reporting what it dropped or cut.
Splits load_splits(const Config& config, const ModelText& model);

}  // namespace finetune
