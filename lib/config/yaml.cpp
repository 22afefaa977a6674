#include "config/yaml.h"

#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/node/impl.h>
#include <yaml-cpp/node/parse.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <fstream>
#include <map>
#include <sstream>
#include <system_error>

#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

constexpr size_t kMaxFileBytes = 64 << 20;  // a config that Ludwig saved holds a whole vocabulary
constexpr size_t kMaxYamlBytes = 1 << 20;   // without the vocabulary, and again once aliases are expanded
constexpr size_t kMaxYamlValues = 20'000;

// For the escapes \N and \_, which PyYAML writes, the parser gives only the second of the character's two bytes.
std::string complete_characters(const std::string& text) {
  std::string whole;
  int awaited = 0;
  for (const char letter : text) {
    const int leading_ones = std::countl_one(static_cast<unsigned char>(letter));
    if (awaited <= 0 && (letter == '\x85' || letter == '\xA0')) whole += '\xC2';
    awaited = leading_ones == 1 ? awaited - 1 : leading_ones - 1;
    whole += letter;
  }
  return whole;
}

// The quoted scalar that starts `rest`, after any anchor or tag, without its closing quote. Empty if there is none.
std::string_view open_quotation(std::string_view rest) {
  while (rest.starts_with('&') || rest.starts_with('!')) {
    rest = trim(rest.substr(std::min(rest.find_first_of(" \t\n"), rest.size())));
  }
  if (!rest.starts_with('"') && !rest.starts_with('\'')) return {};
  for (size_t at = 1; at < rest.size(); ++at) {
    const bool escapes = rest[0] == '"' ? rest[at] == '\\' : rest.substr(at, 2) == "''";
    if (!escapes && rest[at] == rest[0]) return rest.substr(0, at);
    at += escapes ? 1 : 0;
  }
  return {};
}

// The parser drops the blank lines that end a quoted scalar, so parse the scalar again with a letter appended.
std::string with_final_lines(std::string_view quotation) {
  std::string text = YAML::Load(fmt::format("{}x{}", quotation, quotation[0])).Scalar();
  text.pop_back();
  return text;
}

// Builds the tree from the parser's events. The library's own tree shares aliased nodes, even in cycles, and hides
// repeated keys.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::string_view source, Origin origin, Findings& findings)
      : source_(source), start_(std::move(origin)), findings_(findings) {}

  Node take_root() { return std::move(root_); }
  [[noreturn]] void fail(const YAML::Mark& mark, std::string_view message) const {
    findings_.fail({mark.line + 1, start_.flag, start_.key}, message);
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At a stray comma the parser would yield empty documents for ever.
    if (std::exchange(document_start_, mark.pos) == mark.pos) throw YAML::ParserException(mark, "stray character");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(make(Node::Type::Null, mark), anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    const std::string_view quotation = open_quotation(source_.substr(std::min<size_t>(mark.pos, source_.size())));
    const bool spans_lines = quotation.find('\n') != std::string_view::npos;
    Node node = make(Node::Type::Scalar, mark, complete_characters(spans_lines ? with_final_lines(quotation) : text));
    node.quoted = !quotation.empty();
    add(std::move(node), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    mark_ = mark;
    if (!anchored_.contains(anchor)) fail(mark, "an alias refers to the value that holds it. Write the value out.");
    count_copy(anchored_[anchor], open_.size());
    add(anchored_[anchor], YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Node::Type::List, mark), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({make(Node::Type::Map, mark), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;
    YAML::anchor_t anchor;
    std::optional<Node> key;  // in a map, the key that waits for its value
  };

  Node make(Node::Type type, const YAML::Mark& mark, const std::string& text = {}) {
    mark_ = mark;
    Node node{.type = type, .text = text, .origin = {mark.line + 1, start_.flag}};
    count_copy(node, open_.size());
    return node;
  }

  void count_copy(const Node& node, size_t depth) {
    if (depth > kMaxYamlDepth) fail(mark_, fmt::format("nested more than {} levels deep. Flatten it.", kMaxYamlDepth));
    bytes_ += node.name.size() + node.text.size();
    if (++values_ > kMaxYamlValues || bytes_ > kMaxYamlBytes) {
      fail(mark_, fmt::format("too large: with its aliases expanded, a config may hold {} values and {} bytes.",
                              kMaxYamlValues, kMaxYamlBytes));
    }
    for (const Node& child : node.children) count_copy(child, depth + 1);
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.node.is_map()) expand_merge_key(done.node);
    add(std::move(done.node), done.anchor);
  }

  // `<<: *other` brings in the keys that the map does not give itself.
  static void expand_merge_key(Node& map) {
    const Node* merged = map.find("<<");
    if (merged == nullptr) return;
    const std::vector<Node> sources = merged->is_list() ? merged->children : std::vector{*merged};
    if (!std::ranges::all_of(sources, &Node::is_map)) return;
    map.remove("<<");
    for (const Node& source : sources) {
      for (const Node& child : source.children)
        if (map.find(child.name) == nullptr) map.children.push_back(child);
    }
  }

  void add(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchored_[anchor] = node;
    if (open_.empty()) {
      if (root_.is_null()) {
        root_ = std::move(node);
      } else if (!node.is_null()) {
        fail(mark_, "the file holds a second YAML document. Remove the `---` between them, or keep only one.");
      }
      return;
    }
    Open& parent = open_.back();
    if (parent.node.is_map() && !parent.key) {
      if (!node.is_scalar() || node.text.size() > kLongestKey)
        fail(mark_, "a key must be a name. If this is text, put it in quotes.");
      parent.key = std::move(node);
      return;
    }
    node.name = parent.key ? parent.key->text : std::to_string(parent.node.children.size());
    if (parent.key) node.origin.line = parent.key->origin.line;
    parent.key.reset();
    parent.node.children.push_back(std::move(node));
  }

  static constexpr size_t kLongestKey = 200;  // a key is repeated in the origin of every value under it

  std::string_view source_;
  Origin start_;
  Findings& findings_;
  YAML::Mark mark_;
  int document_start_ = -1;
  Node root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchored_;
  size_t values_ = 0;
  size_t bytes_ = 0;
};

void record_keys(Node& node, const std::string& key, Findings& findings) {
  node.origin.key = key;
  std::map<std::string, int> first_lines;
  for (Node& child : node.children) {
    record_keys(child, join_key(key, child.name), findings);
    const auto [first, is_new] = first_lines.emplace(child.name, child.origin.line);
    if (!is_new) findings.error(child.origin, fmt::format("is also given on line {}. Keep only one.", first->second));
  }
}

// The parser lets an unclosed quote swallow the rest of the file, unless the last line has something on it.
std::string with_closing_comment(const std::string& text) {
  const size_t end = text.find_last_not_of(" \t");
  return end != std::string::npos && text[end] == '\n' ? text.substr(0, end + 1) + "#" : text;
}

// Text copied from a web page brings faults that are hard to see.
std::string syntax_advice(std::string_view text) {
  if (trim(text).starts_with("```")) return "Remove the ``` lines around it.";
  if (ascii_lower(text).find("\\ud8") != std::string::npos)
    return R"(YAML has no surrogate pairs, such as \ud83d\ude00. Write the character itself (ensure_ascii=False).)";
  if (const size_t at = text.find(kNoBreakSpace); at != std::string_view::npos) {
    return fmt::format("Line {} holds a no-break space (U+00A0): replace those with plain spaces.",
                       std::ranges::count(text.substr(0, at), '\n') + 1);
  }
  if (const size_t at = text.find("\n\t"); at != std::string_view::npos) {
    return fmt::format("Line {} is indented with a tab, which YAML forbids: use spaces.",
                       std::ranges::count(text.substr(0, at), '\n') + 2);
  }
  return "Check the indentation, and put text that holds `: `, `#` or brackets in quotes.";
}

// YAML 1.1 reads 1e-08 as text and 1.0e-08 as a number.
std::string number_text(const OrderedJson& number) {
  std::string text = number.dump();
  const size_t exponent = text.find('e');
  if (exponent != std::string::npos && text.find('.') == std::string::npos) text.insert(exponent, ".0");
  return text;
}

// Whether every YAML reader takes the text for a string without quotes.
bool is_plain_word(const std::string& text) {
  static const std::set<std::string> kReserved = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"};
  return text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_0123456789") == std::string::npos && !text.empty() &&
         text[0] >= 'a' && !kReserved.contains(text);
}

void emit(YAML::Emitter& out, const OrderedJson& value) {
  if (value.is_object()) {
    out << YAML::BeginMap;
    for (const auto& [key, item] : value.items()) emit(out << YAML::Key << key << YAML::Value, item);
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << (!value.empty() && value[0].is_object() ? YAML::Block : YAML::Flow) << YAML::BeginSeq;
    for (const OrderedJson& item : value) emit(out, item);
    out << YAML::EndSeq;
  } else if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    out << (is_plain_word(text) ? YAML::Auto : YAML::DoubleQuoted) << text;
  } else if (value.is_null()) {
    out << YAML::LowerNull << YAML::Null;
  } else {
    out << (value.is_number() ? number_text(value) : value.dump());
  }
}

std::string decode(const std::string& bytes, const Findings& findings) {
  const Decoded decoded = decode_charset(bytes);
  if (decoded.problem.empty()) return decoded.text;
  findings.fail({.line = static_cast<int>(decoded.line)}, decoded.problem + ". Save the config as text in UTF-8.");
}

// Matches `key: >+`, and longer forms such as `key: &anchor >2+  # comment`.
bool opens_folded_keep(std::string_view line) {
  line = trim(line.substr(0, line.find(" #")));
  const size_t mark = line.rfind(" >");
  if (mark == std::string_view::npos || line.starts_with('#')) return false;
  const std::string_view style = line.substr(mark + 2);
  return trim(line.substr(0, std::min(mark, line.find(" &")))).ends_with(':') &&
         style.find('+') != std::string_view::npos && style.find_first_not_of("+123456789") == std::string_view::npos;
}

// The YAML parser loses the trailing blank lines that the style `>+` is meant to keep.
void refuse_folded_keep(const std::vector<std::string>& lines, Findings& findings) {
  for (int i = 0; i < std::ssize(lines); ++i) {
    if (!opens_folded_keep(lines[i])) continue;
    findings.error({.line = i + 1}, "text in the style `>+` cannot be read. Use `|+`, `>` or double quotes.");
  }
}

// Ludwig's model_hyperparameters.json holds the tokenizer's whole vocabulary, of which nothing is used.
std::string without_vocabulary(const std::string& text) {
  if (text.find("\"vocab\"") == std::string::npos || !Json::accept(text)) return text;
  const auto keeps = [](int depth, OrderedJson::parse_event_t event, const OrderedJson& key) {
    if (depth > kMaxJsonDepth) return false;  // parse_yaml then refuses the rest as too deep
    return event != OrderedJson::parse_event_t::key || depth < 3 || (key != "vocab" && key != "str2freq");
  };
  return dump_json(OrderedJson::parse(text, keeps), 4);
}

}  // namespace

Node parse_yaml(const std::string& text, const Origin& origin, Findings& findings) {
  TreeBuilder builder(text, origin, findings);
  std::istringstream stream(with_closing_comment(text));
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    builder.fail(error.mark, fmt::format("not valid YAML ({}). {}", error.msg, syntax_advice(text)));
  }
  Node root = builder.take_root();
  record_keys(root, origin.key, findings);
  return root;
}

std::string emit_yaml(const OrderedJson& value) {
  YAML::Emitter out;
  emit(out, value);
  ensure(out.good(), "the YAML emitter accepts every config");
  // The emitter leaves three characters unescaped: DEL, and two that YAML 1.1 readers take for line breaks.
  std::string text(out.c_str(), out.size());
  replace_all(text, "\x7f", "\\x7f");
  replace_all(text, "\u2028", "\\u2028");
  replace_all(text, "\u2029", "\\u2029");
  return text + "\n";
}

std::string read_config_file(const std::string& file) {
  static std::map<std::string, std::string> from_pipes;  // a config is read several times, and a pipe gives it once
  if (from_pipes.contains(file)) return from_pipes[file];
  std::ifstream stream(file, std::ios::binary);
  std::string bytes;
  for (std::array<char, 1 << 16> block{}; stream && bytes.size() <= kMaxFileBytes;)
    bytes.append(block.data(), stream.read(block.data(), block.size()).gcount());
  if (!stream.is_open() || stream.bad()) {
    throw ConfigError("{}: cannot read the config: {}. Check the path given to --config.", file,
                      std::generic_category().message(errno));
  }
  if (fs::is_fifo(file)) from_pipes[file] = bytes;
  return bytes;
}

fs::path config_folder(const std::string& file) {
  const bool is_stream = file.starts_with("/dev/fd/") || file == "/dev/stdin" || !fs::is_regular_file(file);
  return is_stream ? fs::path() : fs::path(file).parent_path();
}

Node parse_config_text(const std::string& bytes, Findings& findings) {
  std::string text = bytes.size() > kMaxFileBytes ? bytes : without_vocabulary(decode(bytes, findings));
  if (text.size() > kMaxYamlBytes) {
    const std::string limit = format_bytes(kMaxYamlBytes);
    findings.fail({}, fmt::format("is larger than {}, the limit for a config. Data goes in --dataset.", limit));
  }
  replace_all(text, "\r\n", "\n");
  replace_all(text, "\r", "\n");
  refuse_folded_keep(split(text, '\n'), findings);
  Node root = parse_yaml(text, {}, findings);
  if (!root.is_map()) {
    const std::string held = root.brief();
    findings.fail({}, "must hold keys such as base_model, but holds " + held + ". configs/qlora.yaml is an example.");
  }
  root.origin.line = 0;  // a missing top-level key belongs to no line
  return root;
}

}  // namespace finetune
