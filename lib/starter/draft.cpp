#include "starter/draft.h"

#include <utility>

#include "base/strings.h"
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
  for (const char* key : {"dataset", "training_set", "validation_set", "test_set"}) {
    const Node* paths = root.find(key);
    if (paths != nullptr && paths->is_scalar()) keys[key] = absolute_data_path(paths->text);
    if (paths == nullptr || !paths->is_list()) continue;
    for (size_t i = 0; i < paths->children.size(); ++i) keys[key][i] = absolute_data_path(paths->children[i].text);
  }
  const Node* base = root.find("base_model");
  if (base != nullptr && fs::is_directory(base->text)) keys["base_model"] = absolute_data_path(base->text);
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

std::string absolute_data_path(const std::string& path) {
  if (path == "-" || path.starts_with('~') || path.find("://") != std::string::npos) return path;
  return fs::absolute(path).lexically_normal();
}

}  // namespace finetune
