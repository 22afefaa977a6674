#include "hub/dataset_card.h"

#include <yaml-cpp/yaml.h>

#include "base/error.h"

namespace finetune::hub {
namespace {

std::vector<YAML::Node> one_or_many(const YAML::Node& node) {
  if (!node || node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  std::vector<YAML::Node> items;
  for (const auto& item : node) items.push_back(item);
  return items;
}

// data_files is a pattern, a list of them, or a list of {split, path} whose path is either of those.
Subset parse_subset(const YAML::Node& config) {
  Subset subset{config["config_name"].as<std::string>("default"), config["default"].as<bool>(false)};
  auto folder = config["data_dir"].as<std::string>("");
  if (!folder.empty() && !folder.ends_with('/')) folder += '/';
  for (const YAML::Node& entry : one_or_many(config["data_files"])) {
    for (const YAML::Node& pattern : one_or_many(entry.IsMap() ? entry["path"] : entry)) {
      subset.patterns.push_back({fs::path(folder + pattern.as<std::string>()).lexically_normal(),
                                 entry.IsMap() ? entry["split"].as<std::string>("") : ""});
    }
  }
  if (subset.patterns.empty()) subset.patterns.push_back({folder + "**"});
  return subset;
}

}  // namespace

std::vector<Subset> read_subsets(const fs::path& card) {
  const std::string text = read_file(card, 16, "a dataset's card");
  if (!text.starts_with("---")) return {};
  try {
    const YAML::Node header = YAML::Load(text.substr(0, text.find("\n---")));
    if (!header.IsMap()) return {};
    std::vector<Subset> subsets;
    for (const YAML::Node& config : one_or_many(header["configs"])) subsets.push_back(parse_subset(config));
    return subsets;
  } catch (const YAML::Exception& error) {
    throw InputError("{}: cannot tell the dataset's subsets ({}). Name its files instead: hf://org/name/FOLDER.",
                     card.string(), error.what());
  }
}

}  // namespace finetune::hub
