#pragma once

#include "hub/hub.h"

// Any base_model as a folder. A GGUF model's folder lies in the cache. That folder has the files that the model's keys
// give, and the paths of the GGUF files in place of weights.
namespace finetune {

// As fetch_model, but `name` may also be a GGUF file, or ORG/REPO:TAG. The description of a GGUF model on the hub
// needs only the files' headers.
LocalModel fetch_base(const std::string& name, ModelFiles files, const std::optional<std::string>& commit = {});

// Whether the path is that of a file that begins as a GGUF file does.
bool has_gguf_signature(const fs::path& path);

// The files that hold the folder's weights, if it stands for a GGUF model that is on this machine. Otherwise none.
std::vector<fs::path> gguf_files_of(const fs::path& folder);

}  // namespace finetune
