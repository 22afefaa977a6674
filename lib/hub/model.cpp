#include <set>

#include "base/json.h"
#include "base/strings.h"
#include "hub/repository.h"

namespace finetune {
namespace {

using hub::Snapshot;

struct WeightNames {
  std::vector<std::string> safetensors;  // one file, or an index of shards
  std::vector<std::string> pickles;
  const char* python_class;
};

const WeightNames kModelWeights = {{"model.safetensors", "model.safetensors.index.json"},
                                   {"pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth"},
                                   "transformers.AutoModelForCausalLM"};
const WeightNames kAdapterWeights = {
    {"adapter_model.safetensors"}, {"adapter_model.bin"}, "peft.AutoPeftModelForCausalLM"};

void refuse_pickles(const std::string& name, const WeightNames& weights,
                    const std::function<bool(const std::string&)>& exists) {
  const auto pickle = std::ranges::find_if(weights.pickles, exists);
  if (pickle == weights.pickles.end()) return;
  throw InputError(
      "{} has its weights only as a Python pickle ({}), which can run code and is never loaded. Choose a copy in "
      "safetensors or, if you trust this one, convert it in Python: "
      "{}.from_pretrained(SOURCE).save_pretrained(FOLDER).",
      name, *pickle, weights.python_class);
}

void fetch_required(Snapshot& snapshot, const std::string& name, const std::string& file, const char* advice) {
  if (!snapshot.fetch(file)) throw InputError("{} has no {}. {}", name, file, advice);
}

std::set<std::string> shard_names(const fs::path& index_path) {
  const Json index = read_json(index_path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty() ||
      !std::all_of(map->begin(), map->end(), [](const Json& shard) { return shard.is_string(); })) {
    throw InputError("{}: weight_map must give a file name for each tensor. Use another copy of the model.",
                     index_path.string());
  }
  std::set<std::string> names;
  for (const Json& shard : *map) names.insert(shard.get<std::string>());
  return names;
}

void fetch_weights(Snapshot& snapshot, const std::string& name, const WeightNames& weights) {
  for (const std::string& file : weights.safetensors) {
    if (!snapshot.fetch(file)) continue;
    if (!file.ends_with(".index.json")) return;
    for (const std::string& shard : shard_names(snapshot.folder() / file)) {
      fetch_required(snapshot, name, shard, "The index lists that shard, so the repository is broken: use another.");
    }
    return;
  }
  refuse_pickles(name, weights, [&](const std::string& file) { return snapshot.exists(file); });
  throw InputError("{} has no {}. Choose a repository with weights in safetensors.", name,
                   join(weights.safetensors, " or "));
}

[[noreturn]] void refuse_adapter(const std::string& name) {
  throw InputError(
      "{} holds an adapter, not a model. Set base_model to the model that it was made for, and name the adapter with "
      "--model_load_path or adapter.pretrained_adapter_weights.",
      name);
}

// The tokenizer is fetched last, so that a cached tokenizer proves that the optional files were looked up.
void fetch_description(Snapshot& snapshot, const std::string& name) {
  if (!snapshot.fetch("config.json")) {
    if (snapshot.exists("adapter_config.json")) refuse_adapter(name);
    throw InputError("{0} has no config.json. Check the name. For GGUF files, add the quantisation, as in {0}:Q4_K_M.",
                     name);
  }
  if (read_json(snapshot.folder() / "config.json").contains("vision_config")) {  // an exported model needs these files
    for (const char* file : {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"})
      snapshot.fetch(file);
  }
  for (const char* file :
       {"generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
        "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    snapshot.fetch(file);
  }
  const bool has_sentencepiece = snapshot.fetch("tokenizer.model");
  if (!snapshot.fetch("tokenizer.json") && !has_sentencepiece) {
    throw InputError("{} has neither tokenizer.json nor tokenizer.model. Choose a copy with its tokenizer.", name);
  }
}

std::optional<fs::path> local_folder(const std::string& name) {
  fs::path path = hub::expand_home(name);
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return path;
  if (fs::exists(path, ignored)) throw InputError("{} is a file. Name the folder that holds it.", name);
  return std::nullopt;
}

void refuse_gguf_folder(const fs::path& folder) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != ".gguf") continue;
    throw InputError("{} has no config.json, but GGUF files. Name one of them, such as {}.", folder.string(),
                     entry.path().string());
  }
}

void check_local_weights(const fs::path& folder, const WeightNames& weights) {
  const auto exists = [&](const std::string& file) {
    std::error_code ignored;
    return fs::exists(folder / file, ignored);
  };
  if (std::ranges::none_of(weights.safetensors, exists)) refuse_pickles(folder.string(), weights, exists);
}

// [hf://]org/name[@revision]. Without the prefix, "models/typo" beside a folder "models" is taken for a path.
hub::Repo parse_repo(const std::string& name) {
  const bool prefixed = name.starts_with("hf://");
  const auto [id, revision] = split_hub_name(name);
  hub::Repo repo{hub::RepoKind::Model, id, revision.value_or("main")};

  std::error_code ignored;
  if (name.ends_with(".gguf") && !prefixed) {
    throw InputError("{}: no such file (the working folder is {}). Check the path. On the hub, write org/name:Q4_K_M.",
                     name, fs::current_path(ignored).string());
  }
  if (!hub::is_repo_id(repo.id)) {
    throw InputError("{}: no such folder (the working folder is {}), and not a hub id like org/name. Check the path.",
                     name, fs::current_path(ignored).string());
  }
  const fs::path parent = fs::path(repo.id).parent_path();
  if (!prefixed && fs::is_directory(parent, ignored)) {
    throw InputError("{0}: no such folder, though {1} exists. Check the path, or write hf://{0} for the hub.", name,
                     fs::absolute(parent).string());
  }
  return repo;
}

}  // namespace

HubName split_hub_name(const std::string& name) {
  if (name.starts_with('/')) return {name};
  const std::string text = name.substr(name.starts_with("hf://") ? 5 : 0);
  const size_t at = text.find('@');
  return {text.substr(0, at), at == std::string::npos ? std::nullopt : std::optional(text.substr(at + 1))};
}

LocalModel fetch_model(const std::string& name, ModelFiles files, const std::optional<std::string>& commit) {
  if (const auto folder = local_folder(name)) {
    for (const char* inside : {".", "model_weights", "model/model_weights"}) {  // a run, too
      if (!fs::exists(*folder / "config.json") && fs::exists(*folder / inside / "adapter_config.json"))
        refuse_adapter(name);
    }
    if (!fs::exists(*folder / "config.json")) refuse_gguf_folder(*folder);
    if (files == ModelFiles::All) check_local_weights(*folder, kModelWeights);
    return {*folder};
  }
  hub::Repo repo = parse_repo(name);
  if (commit) repo.revision = *commit;
  return hub::with_snapshot(repo, [&](Snapshot& snapshot) {
    fetch_description(snapshot, repo.id);
    if (files == ModelFiles::All) fetch_weights(snapshot, repo.id, kModelWeights);
  });
}

LocalModel fetch_adapter(const std::string& name) {
  if (const auto folder = local_folder(name)) {
    check_local_weights(*folder, kAdapterWeights);
    return {*folder};
  }
  const hub::Repo repo = parse_repo(name);
  return hub::with_snapshot(repo, [&](Snapshot& snapshot) {
    fetch_required(snapshot, repo.id, "adapter_config.json", "Check the name: it must be a PEFT adapter.");
    fetch_weights(snapshot, repo.id, kAdapterWeights);
  });
}

}  // namespace finetune
