#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace finetune {

struct LocalModel {
  fs::path folder;
  std::optional<std::string> commit;  // when it came from the hub
};

enum class ModelFiles { Description, All };  // Description: config.json, the tokenizer and the chat template

// A folder as it is, or a hub id from the Hugging Face cache, downloading what that lacks. With a commit, exactly it.
LocalModel fetch_model(const std::string& name, ModelFiles files, const std::optional<std::string>& commit = {});

// The same for a PEFT adapter.
LocalModel fetch_adapter(const std::string& name);

// The data files (JSON, JSON Lines, CSV, TSV, Parquet, Arrow; gzipped or not) that an address names, sorted by name:
//   hf://[datasets/]org/name[@revision][/file, folder or glob]    or Ludwig's    hf://org/name--subset
// Each path ends with the file's name in the repository. Never empty.
std::vector<fs::path> fetch_dataset(const std::string& address);

}  // namespace finetune
