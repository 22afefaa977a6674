#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace finetune {

// A model's tokenizer, with some special tokens added.
struct GrownTokenizer {
  fs::path folder;                // has its files, and config.json
  std::vector<int64_t> ids;       // of those tokens, ascending. One that the tokenizer had keeps its id
  int64_t first_new = INT64_MAX;  // the others count from here

  int64_t vocabulary(int64_t stored) const { return ids.empty() ? stored : std::max(stored, ids.back() + 1); }
};

// The files are written once, to the cache. With no tokens they are the model's own.
GrownTokenizer add_special_tokens(const fs::path& model, const std::vector<std::string>& tokens);

// The added tokens that the second folder's tokenizer.json has beyond the first's, in order.
std::vector<std::string> tokens_added_to(const fs::path& model, const fs::path& grown);

}  // namespace finetune
