#pragma once

#include "hub/repository.h"

// The names of GGUF files, read as llama.cpp reads them.
namespace finetune {

struct TaggedRepo {
  hub::Repo repo;
  std::string tag;  // such as Q4_K_M
};

// [hf://]org/name:tag[@revision]. Nothing for a name without a tag, or for a path.
std::optional<TaggedRepo> parse_tagged_repo(const std::string& name);

// For any one of NAME-00001-of-00003.gguf and its siblings, all of them in order. For another name, only that name.
std::vector<std::string> gguf_parts_named(const std::string& name);

// The parts of the first model among a repository's files that has the tag in its path, as a whole word.
std::vector<std::string> choose_gguf_files(const std::string& repo, std::vector<std::string> files,
                                           const std::string& tag);

}  // namespace finetune
