#pragma once

#include <optional>
#include <string>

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

}  // namespace finetune
