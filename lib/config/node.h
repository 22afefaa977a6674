#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace finetune {

// Where and how the user wrote a value. The origin stays with a value that moves from a legacy key to its current key.
struct Origin {
  int line = 0;
  std::string flag;  // empty for a value from the file
  std::string key;   // dotted
};

// A YAML value. Scalars stay text until a setting reads them, so `1e-4` can be a number and `007` a name.
struct Node {
  enum class Type { Null, Scalar, List, Map };

  Type type = Type::Null;
  std::string name;  // the node's key in a map, or its index in a list
  std::string text;
  std::vector<Node> children;
  Origin origin;
  bool quoted = false;  // a quoted scalar is text, whatever it spells

  static Node scalar(std::string text, Origin origin = {}) {
    return {.type = Type::Scalar, .text = std::move(text), .origin = std::move(origin)};
  }

  bool is_null() const { return type == Type::Null; }
  bool is_scalar() const { return type == Type::Scalar; }
  bool is_list() const { return type == Type::List; }
  bool is_map() const { return type == Type::Map; }
  bool from_flag() const { return !origin.flag.empty(); }

  // Keys are dotted paths from this node, such as input_features.0.name.
  const Node* find(std::string_view key) const;
  Node* find(std::string_view key) { return const_cast<Node*>(std::as_const(*this).find(key)); }
  bool has(std::string_view key) const;  // present and not null
  void remove(std::string_view key);
  // Replaces or adds a value, creating missing sections. False if the key leads through a scalar or past a list's end.
  bool put(std::string_view key, Node value);

  // The value, shortened for a message.
  std::string brief() const;
};

// "a.b" from "a" and "b"; "b" from "" and "b".
std::string join_key(std::string_view parent, std::string_view name);
// "a.b" from "a.b.c"; "" from "a".
std::string_view parent_key(std::string_view key);
inline std::string_view last_name(std::string_view key) { return key.substr(key.rfind('.') + 1); }

// Collects a config's errors, warnings and notes, so that the user sees them all at once.
class Findings {
 public:
  explicit Findings(std::string file) : file_(std::move(file)) {}

  // "file:line: key: message", or the flag in place of the file.
  std::string locate(const Origin& origin, std::string_view message) const;

  // Keeps only a key's first error, because later errors tend to follow from the first.
  void error(const Origin& origin, std::string_view message);
  // Throws a ConfigError at once, for a fault that ends the parsing.
  [[noreturn]] void fail(const Origin& origin, std::string_view message) const;
  void warning(const Origin& origin, std::string_view message) { warnings_.push_back(locate(origin, message)); }
  void note(const Origin& origin, std::string_view message) { notes_.push_back(locate(origin, message)); }
  void note(std::string message) { notes_.push_back(std::move(message)); }

  // Throws a ConfigError with every error, in the file's order.
  void throw_if_errors();

  const std::vector<std::string>& warnings() const { return warnings_; }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::string file_;
  std::set<std::string> faulty_keys_;
  std::vector<std::pair<int, std::string>> errors_;  // with their lines
  std::vector<std::string> warnings_;
  std::vector<std::string> notes_;
};

// Where a key is written. For an absent key, where its nearest section is written.
Origin origin_of(const Node& root, std::string_view key);

}  // namespace finetune
