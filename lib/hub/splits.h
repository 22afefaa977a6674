#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

// Which split a file belongs to, by the rules of the datasets library.
namespace finetune {

enum class Part { Training, Validation, Test };

// "train", "dev", "eval" and the like.
std::optional<Part> part_called(std::string_view word);
// By such a word in the name, as in test-00000.parquet or train_sft.
std::optional<Part> part_in(std::string_view name);

struct DataFile {
  fs::path path;
  std::optional<Part> part;
  std::string split;  // its name, where a dataset's card gives one
};

// By the file's name, or else its folder's.
DataFile with_named_part(const fs::path& path);

// Where the files are of several splits, keeps only those of `wanted`; if there are none, that is an InputError.
// `source` is for messages.
void keep_part(std::vector<DataFile>& files, Part wanted, std::string_view source);
// Keeps the files of the split with that name, such as train_prefs. Files that name no split are all `train`.
void keep_split(std::vector<DataFile>& files, const std::string& name, std::string_view source);

}  // namespace finetune
