#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "hub/splits.h"

namespace finetune {

struct LocalModel {
  fs::path folder;
  std::optional<std::string> commit;  // when it came from the hub
};

enum class ModelFiles { Description, All };  // Description: config.json, the tokenizer and the chat template

// A folder as it is, or a hub id from the Hugging Face cache, downloading what that lacks. With a commit, exactly it.
LocalModel fetch_model(const std::string& name, ModelFiles files, const std::optional<std::string>& commit = {});

// The parts of [hf://]org/name[@revision].
struct HubName {
  std::string id;
  std::optional<std::string> revision;
};
HubName split_hub_name(const std::string& name);

// As fetch_model, for a PEFT adapter.
LocalModel fetch_adapter(const std::string& name);

// The data files (JSON, JSON Lines, CSV, TSV, Parquet, Arrow; gzipped or not) that an address names, sorted by name:
//   hf://[datasets/]org/name[@revision][/file, folder or glob]    or Ludwig's    hf://org/name--subset
// With `wanted`, only those for that set, if it has several splits; with `split`, only that one. Each path ends with
// the file's name in the repository.
std::vector<DataFile> fetch_dataset(const std::string& address, std::optional<Part> wanted = {},
                                    const std::string& split = "");

}  // namespace finetune
