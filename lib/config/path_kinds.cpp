#include <map>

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

}  // namespace finetune::kinds
