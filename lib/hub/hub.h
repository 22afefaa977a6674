#pragma once

#include "base/files.h"

namespace finetune {

// The split that a file belongs to. Names are read by the rules of the datasets library.
enum class Part { Training, Validation, Test };

// Reads "train", "dev", "eval" and the like.
std::optional<Part> part_called(std::string_view word);
// Looks for such a word in the name, as in test-00000.parquet or train_sft.
std::optional<Part> part_in(std::string_view name);

struct DataFile {
  fs::path path;
  std::optional<Part> part;
  std::string split;  // the split's name, where the dataset's card gives it
};

// Takes the part from the file's name, or else from the name of the file's folder.
DataFile with_named_part(const fs::path& path);

// Where the files are of several splits, keeps only the files of `wanted`; having no such file is an InputError.
// `source` is for messages.
void keep_part(std::vector<DataFile>& files, Part wanted, std::string_view source);
// Keeps the files of the split with that name, such as train_prefs. Files that name no split are all `train`.
void keep_split(std::vector<DataFile>& files, const std::string& name, std::string_view source);

struct LocalModel {
  fs::path folder;
  std::optional<std::string> commit;  // of a model from the hub
};

enum class ModelFiles { Description, All };  // Description: config.json, the tokenizer and the chat template

// `name` is a folder, or a hub id, whose files are downloaded unless the Hugging Face cache has them. `commit`
// overrides the id's revision.
LocalModel fetch_model(const std::string& name, ModelFiles files, const std::optional<std::string>& commit = {});

// The parts of [hf://]org/name[@revision]. An absolute path has no revision.
struct HubName {
  std::string id;
  std::optional<std::string> revision;
};
HubName split_hub_name(const std::string& name);

// As fetch_model, for a PEFT adapter.
LocalModel fetch_adapter(const std::string& name);

// The data files (JSON, JSON Lines, CSV, TSV, Parquet, Arrow; gzipped or not) that an address names, sorted by name:
//   hf://[datasets/]org/name[@revision][/file, folder or glob]    or Ludwig's    hf://org/name--subset
// With `wanted`, a dataset of several splits gives only the files for that part; with `split`, only the files of that
// split. Each path ends with the file's name in the repository.
std::vector<DataFile> fetch_dataset(const std::string& address, std::optional<Part> wanted = {},
                                    const std::string& split = "");

namespace hub {
// Whether the text has the form of org/name, or of an old id without an org.
bool is_repo_id(std::string_view text);
}  // namespace hub

}  // namespace finetune
