#include "config/node.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {

const Node* Node::find(std::string_view key) const {
  const Node* node = this;
  if (key.empty()) return node;
  for (const std::string& part : split(key, '.')) {
    const auto child = std::ranges::find(node->children, part, &Node::name);
    if (child == node->children.end()) return nullptr;
    node = &*child;
  }
  return node;
}

bool Node::has(std::string_view key) const {
  const Node* node = find(key);
  return node != nullptr && !node->is_null();
}

void Node::remove(std::string_view key) {
  Node* parent = find(parent_key(key));
  if (parent == nullptr) return;
  std::erase_if(parent->children, [&](const Node& child) { return child.name == last_name(key); });
  if (!parent->is_list()) return;
  for (size_t i = 0; i < parent->children.size(); ++i) parent->children[i].name = std::to_string(i);
}

bool Node::put(std::string_view key, Node value) {
  value.name = last_name(key);
  if (Node* existing = find(key)) {
    *existing = std::move(value);
    return true;
  }
  const std::string_view above = parent_key(key);
  if (!has(above)) {
    Node section{.type = value.name == "0" ? Type::List : Type::Map, .origin = value.origin};
    section.origin.key = above;
    if (!put(above, std::move(section))) return false;
  }
  Node& parent = *find(above);
  if (parent.is_scalar() || (parent.is_list() && value.name != std::to_string(parent.children.size()))) return false;
  parent.children.push_back(std::move(value));
  return true;
}

std::string Node::brief() const {
  constexpr size_t kShownBytes = 60;
  if (is_null()) return "nothing";
  std::vector<std::string> parts;
  for (const Node& child : children)
    parts.push_back(is_map() ? child.name + ": ..." : child.is_scalar() ? child.text : "...");
  const std::string whole = is_list() ? "[" + join(parts) + "]" : is_map() ? "{" + join(parts) + "}" : text;
  const std::string_view shown = utf8_prefix(whole, std::min(kShownBytes, whole.find('\n')));
  return fmt::format("`{}{}`", shown, shown.size() < whole.size() ? "..." : "");
}

std::string join_key(std::string_view parent, std::string_view name) {
  return fmt::format("{}{}{}", parent, parent.empty() ? "" : ".", name);
}

std::string_view parent_key(std::string_view key) {
  const size_t dot = key.rfind('.');
  return dot == std::string_view::npos ? std::string_view() : key.substr(0, dot);
}

std::string Findings::locate(const Origin& origin, std::string_view message) const {
  std::string place = origin.line > 0 ? fmt::format("{}:{}", file_, origin.line) : file_;
  if (!origin.flag.empty()) place = origin.flag;
  return fmt::format("{}: {}{}{}", place, origin.key, origin.key.empty() ? "" : ": ", message);
}

void Findings::error(const Origin& origin, std::string_view message) {
  if (faulty_keys_.insert(locate(origin, "")).second) errors_.emplace_back(origin.line, locate(origin, message));
}

void Findings::fail(const Origin& origin, std::string_view message) const {
  throw ConfigError("{}", locate(origin, message));
}

void Findings::throw_if_errors() {
  constexpr size_t kMostShown = 100;  // beyond this, the file is something other than a config
  if (errors_.empty()) return;
  if (errors_.size() == 1) throw ConfigError("{}", errors_[0].second);
  std::ranges::stable_sort(errors_, {}, [](const auto& error) { return error.first; });
  std::string message = fmt::format("the config has {} problems:", errors_.size());
  for (size_t i = 0; i < std::min(errors_.size(), kMostShown); ++i) message += "\n  " + errors_[i].second;
  throw ConfigError("{}{}", message, errors_.size() > kMostShown ? "\n  ..." : "");
}

Origin origin_of(const Node& root, std::string_view key) {
  std::string_view present = key;
  while (root.find(present) == nullptr) present = parent_key(present);
  Origin origin = root.find(present)->origin;
  if (present != key) origin.key = key;
  return origin;
}

}  // namespace finetune
