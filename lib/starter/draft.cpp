#include "starter/draft.h"

#include <utility>

#include "base/regex.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/kinds.h"
#include "config/yaml.h"

namespace finetune {
namespace {

// Top-level keys in the order in which they are written, a paragraph to a row. Any others follow.
std::vector<std::vector<std::string>> paragraphs() {
  return {{"base_model", "dataset", "training_set", "validation_set", "test_set", "random_seed"},
          {"datasets", "prompt", "input_features", "output_features"},
          {"preprocessing"},
          {"quantization", "adapter", "model_parameters", "backend"},
          {"trainer"},
          {"generation"}};
}

// Users' names are in them, so nothing in the text may end the comment.
std::string as_comments(const std::vector<std::string>& sentences) {
  constexpr size_t kWidth = 116;
  std::string text;
  for (std::string sentence : sentences) {
    for (const char* line_break : {"\n", "\u2028", "\u2029"}) replace_all(sentence, line_break, " ");
    std::string line = "#";
    for (const std::string& word : split(printable(sentence), ' ')) {
      if (line.size() + word.size() > kWidth) text += std::exchange(line, "#  ") + "\n";
      line += " " + word;
    }
    text += line + "\n";
  }
  return text;
}

}  // namespace

void Draft::set(const std::string& key, OrderedJson value) {
  OrderedJson* place = &keys;
  for (const std::string& name : split(key, '.')) place = &(*place)[name];
  *place = std::move(value);
}

void Draft::apply(const ConfigSource& flags) {
  Findings findings("the command line");
  const Node root = read_config_tree({.text = emit_yaml(keys), .overrides = flags.overrides}, findings);
  findings.throw_if_errors();
  keys = kinds::to_json(root);
}

// A checked config has its paths in full.
void Draft::make_paths_absolute() {
  static const Regex kPathKey(R"(/base_model|/dataset|/\w+_set|.*/(?:path|template_file|pretrained_adapter_weights))");
  const OrderedJson resolved = config_to_json(check().config);
  const OrderedJson leaves = keys.flatten();
  for (const auto& [key, value] : leaves.items()) {
    OrderedJson::json_pointer place(key);
    if (place.back().find_first_not_of("0123456789") == std::string::npos) place.pop_back();  // one of a list
    if (kPathKey.matches_whole(place.to_string()) && resolved.contains(place)) keys[place] = resolved[place];
  }
}

CheckedConfig Draft::check() const { return check_config({.text = emit_yaml(keys), .name = "the new config"}); }

std::string Draft::to_yaml() const {
  std::vector<std::string> blocks = {as_comments(header)};
  OrderedJson left = keys;
  for (const std::vector<std::string>& paragraph : paragraphs()) {
    std::string& block = blocks.emplace_back();
    for (const std::string& key : paragraph) {
      if (comments.contains(key)) block += as_comments(comments.at(key));
      if (left.erase(key) > 0) block += emit_yaml({{key, keys[key]}});
    }
  }
  if (!left.empty()) blocks.push_back(emit_yaml(left));
  std::erase(blocks, "");
  return join(blocks, "\n");
}

}  // namespace finetune
