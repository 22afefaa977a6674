#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/regex.h"
#include "config/kinds.h"

namespace finetune::kinds {
namespace {

std::map<std::string, std::string> ludwig_presets() {
  std::map<std::string, std::string> presets = {
      {"mistral-7b", "mistralai/Mistral-7B-v0.1"},
      {"mistral-7b-instruct", "mistralai/Mistral-7B-Instruct-v0.1"},
      {"mixtral-8x7b", "mistralai/Mixtral-8x7B-v0.1"},
      {"mixtral-8x7b-instruct", "mistralai/Mixtral-8x7B-Instruct-v0.1"},
  };
  const auto add = [&](const std::string& owner, const std::vector<std::string>& names, const char* suffix = "") {
    for (const std::string& name : names) presets[name] = owner + "/" + name + suffix;
  };
  for (const std::string size : {"7b", "13b", "70b", "7b-chat", "13b-chat", "70b-chat"}) {
    presets["llama-2-" + size] = "meta-llama/Llama-2-" + size + "-hf";
  }
  for (const std::string size : {"7b", "13b", "34b"}) {
    presets["codellama-" + size] = "codellama/CodeLlama-" + size + "-hf";
    presets["codellama-" + size + "-instruct"] = "codellama/CodeLlama-" + size + "-Instruct-hf";
  }
  add("lmsys", {"vicuna-7b", "vicuna-13b"}, "-v1.3");
  add("HuggingFaceH4", {"zephyr-7b-alpha", "zephyr-7b-beta"});
  add("bigscience", {"bloomz-3b", "bloomz-7b1"});
  add("facebook", {"opt-350m", "opt-1.3b", "opt-6.7b"});
  add("microsoft", {"phi-1", "phi-1_5", "phi-2"});
  add("EleutherAI", {"gpt-neo-2.7B", "gpt-j-6b", "pythia-2.8b", "pythia-12b"});
  return presets;
}

std::string absolute_in(const fs::path& folder, const std::string& path) {
  const auto home = environment("HOME");
  const fs::path whole =
      fs::absolute(home && path.starts_with("~/") ? fs::path(*home + path.substr(1)) : folder / path);
  // Dropping `..` from the text would go astray after a symbolic link, so the system resolves the path up to there.
  fs::path result;
  for (const fs::path& part : whole) {
    if (part == "." || part.empty()) continue;
    std::error_code missing;
    const fs::path parent = part == ".." ? fs::canonical(result / part, missing) : fs::path();
    result = parent.empty() ? result / part : parent;
  }
  return result.string();
}

bool is_folder(const std::string& path) {
  std::error_code unreachable;
  return fs::is_directory(path, unreachable);
}

std::optional<std::string> read_folder_or_hub_id(const Node& node, const fs::path& config_folder) {
  const std::string& name = node.text;
  if (name.empty()) return std::nullopt;
  std::string here = absolute_in({}, name);
  if (is_folder(here)) return here;
  std::string beside_config = absolute_in(config_folder, name);
  if (!node.from_flag() && is_folder(beside_config)) return beside_config;
  return name.starts_with('.') || name.starts_with('~') ? here : name;
}

using ModuleNames = std::vector<std::string>;

bool is_module_name(const Node& node) {
  return !node.text.empty() && std::ranges::all_of(node.text, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '-';
  });
}

std::optional<ModuleNames> read_names(const Node& node) {
  if (node.is_null()) return ModuleNames();
  const std::vector<Node> modules = node.is_list() ? node.children : std::vector{node};
  if (modules.empty() || !std::ranges::all_of(modules, is_module_name)) return std::nullopt;
  ModuleNames names;
  names.reserve(modules.size());
  for (const Node& module : modules) names.push_back(module.text);
  if (std::ssize(names) - std::ranges::count(names, "lm_head") > 1 && std::ranges::count(names, "all-linear") > 0) {
    throw ConfigError("`all-linear` already names every projection. Give it alone, or list the modules.");
  }
  return names;
}

std::optional<ModuleNames> read_saved_modules(const Node& node) {
  const std::optional<ModuleNames> names = read_names(node);
  const auto is_embedding = [](const std::string& name) { return name == "embed_tokens" || name == "lm_head"; };
  return names && std::ranges::all_of(*names, is_embedding) ? names : std::nullopt;
}

OrderedJson write_names(const ModuleNames& names) { return names.empty() ? OrderedJson() : OrderedJson(names); }

void check_pattern(const std::string& pattern) { const Regex compiled(pattern); }

template <typename T>
Kind<ModulePatterns> patterns_of(const Kind<T>& values) {
  const auto read = [values](const Node& node) -> std::optional<ModulePatterns> {
    if (!node.is_null() && !node.is_map()) return std::nullopt;
    ModulePatterns patterns;
    for (const Node& entry : node.children) {
      const std::optional<T> value = values.read(entry);
      if (!value) return std::nullopt;
      check_pattern(entry.name);
      patterns.emplace_back(entry.name, *value);
    }
    return patterns;
  };
  const auto write = [](const ModulePatterns& patterns) {
    OrderedJson map;
    for (const auto& [pattern, value] : patterns) map[pattern] = static_cast<T>(value);
    return map;
  };
  return {
      "a map such as `{v_proj: 32}`, from a regular expression for the end of a module's path to " + values.description,
      read, write};
}

using LayerRange = std::array<int64_t, 2>;
using Sizes = std::vector<std::optional<int64_t>>;

constexpr int64_t kLastDevice = 4095;

void refuse_host_devices(const Node& node) {
  for (const std::string& word : {node.name, node.text}) {
    if (ascii_lower(word) != "cpu" && ascii_lower(word) != "disk") continue;
    throw ConfigError(
        "layers cannot be placed on `{}`: every layer trains on its rank's device. Remove it; to save "
        "memory, use quantization, more GPUs or trainer.memory_limit.",
        word);
  }
  for (const Node& child : node.children) refuse_host_devices(child);
}

std::optional<int64_t> read_index(std::string_view text, int64_t highest = kLargestCount) {
  return integer(0, highest).read({.type = Node::Type::Scalar, .text = std::string(text)});
}

// The entries of a list, or of a map from 0 or cuda:0, by device. A device that is left out has a null entry.
std::optional<std::vector<Node>> by_device(const Node& node) {
  if (node.children.empty()) return std::nullopt;
  std::vector<Node> entries;
  for (const Node& child : node.children) {
    constexpr std::string_view kPrefix = "cuda:";
    const auto device =
        read_index(child.name.substr(child.name.starts_with(kPrefix) ? kPrefix.size() : 0), kLastDevice);
    if (!device) return std::nullopt;
    entries.resize(std::max<size_t>(entries.size(), *device + 1));
    if (!entries[*device].is_null()) throw ConfigError("device {} is named twice. Keep only one.", *device);
    entries[*device] = child;
  }
  return entries;
}

// 0-15, [0, 15], or a single layer.
std::optional<LayerRange> read_range(const Node& node) {
  std::vector<std::string> ends = node.is_scalar() ? split(node.text, '-') : std::vector<std::string>();
  for (const Node& child : node.children) ends.push_back(child.text);
  if (node.is_map() || ends.empty() || ends.size() > 2) return std::nullopt;
  const auto first = read_index(ends.front());
  const auto last = read_index(ends.back());
  if (!first || !last || *last < *first) return std::nullopt;
  return LayerRange{*first, *last};
}

std::optional<std::vector<LayerRange>> read_device_map(const Node& node) {
  refuse_host_devices(node);
  std::vector<LayerRange> ranges;
  if (node.is_null() || is_word(node, "balanced") || is_word(node, "auto")) return ranges;
  const auto entries = by_device(node);
  if (!entries) return std::nullopt;
  for (const Node& entry : *entries) {
    const auto range = read_range(entry);
    if (!range) return std::nullopt;
    const int64_t next = ranges.empty() ? 0 : ranges.back()[1] + 1;
    if ((*range)[0] != next) {
      throw ConfigError("device {} must start at layer {}: ranges include both ends and follow each other from 0.",
                        ranges.size(), next);
    }
    ranges.push_back(*range);
  }
  return ranges;
}

std::optional<Sizes> read_device_memory(const Node& node) {
  refuse_host_devices(node);
  Sizes sizes;
  if (node.is_null()) return sizes;
  const auto entries = by_device(node);
  if (!entries) return std::nullopt;
  for (const Node& entry : *entries) {
    const auto size = optional(byte_size()).read(entry);
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

OrderedJson write_device_memory(const Sizes& sizes) {
  OrderedJson list;
  for (const auto& size : sizes) list.push_back(optional(byte_size()).write(size));
  return list;
}

}  // namespace

Kind<std::string> file_path(const fs::path& folder) {
  return {"a path", [=](const Node& node) -> std::optional<std::string> {
            if (node.text.empty()) return std::nullopt;
            if (node.text == "-" || node.text.find("://") != std::string::npos) return node.text;
            return absolute_in(node.from_flag() ? fs::path() : folder, node.text);
          }};
}

Kind<Paths> file_paths(const fs::path& folder) {
  const auto read = [one = file_path(folder)](const Node& node) -> std::optional<Paths> {
    Paths paths;
    if (node.is_null()) return paths;
    for (const Node& item : node.is_list() ? node.children : std::vector{node}) {
      const std::optional<std::string> path = one.read(item);
      if (!path) return std::nullopt;
      paths.push_back(*path);
    }
    return paths;
  };
  const auto write = [](const Paths& paths) {
    if (paths.empty()) return OrderedJson();
    return paths.size() == 1 ? OrderedJson(paths[0]) : OrderedJson(paths);
  };
  return {"a path, a list of paths, or `null`", read, write};
}

Kind<std::string> folder_or_hub_id(const fs::path& folder) {
  return {"a folder or a Hugging Face id", [=](const Node& node) { return read_folder_or_hub_id(node, folder); }};
}

Kind<std::string> model_name(const fs::path& folder) {
  return {"a folder, a Hugging Face id or one of Ludwig's presets", [=](const Node& node) {
            const auto presets = ludwig_presets();
            return presets.contains(node.text) ? presets.at(node.text) : read_folder_or_hub_id(node, folder);
          }};
}

Kind<ModuleNames> target_modules() {
  return {"a list of module names such as `[q_proj, v_proj]`, `all-linear`, or `null`", read_names, write_names};
}

Kind<ModuleNames> saved_modules() {
  return {"a list of `embed_tokens`, `lm_head` or both, or `null`", read_saved_modules, write_names};
}

Kind<ModulePatterns> module_patterns(const Kind<double>& values) { return patterns_of(values); }
Kind<ModulePatterns> module_patterns(const Kind<int64_t>& values) { return patterns_of(values); }

Kind<std::vector<LayerRange>> device_map() {
  return {"`balanced`, or each device's layers, such as `{0: 0-15, 1: 16-31}`", read_device_map,
          [](const std::vector<LayerRange>& map) { return map.empty() ? OrderedJson("balanced") : OrderedJson(map); }};
}

Kind<Sizes> device_memory() {
  return {"a size for each device, such as `{0: 10GiB, 1: 22GiB}`, or `null`", read_device_memory, write_device_memory};
}

}  // namespace finetune::kinds
