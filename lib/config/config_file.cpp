#include "config/config_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/charset.h"
#include "base/error.h"
#include "base/strings.h"
#include "config/yaml.h"

namespace finetune {
namespace {

constexpr size_t kMaxFileBytes = 64 << 20;  // with a vocabulary in it

[[noreturn]] void fail(const Findings& findings, int line, std::string_view message) {
  throw ConfigError("{}", findings.locate({.line = line}, message));
}

std::string decode(const std::string& bytes, const Findings& findings) {
  const Decoded decoded = decode_charset(bytes);
  if (!decoded.problem.empty())
    fail(findings, static_cast<int>(decoded.line), decoded.problem + ". Save the config as text in UTF-8.");
  return decoded.text;
}

std::vector<std::string> split_lines(std::string_view text) {
  std::vector<std::string> lines(1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) == "\r\n") continue;
    if (text[i] == '\r' || text[i] == '\n') {
      lines.emplace_back();
    } else {
      lines.back() += text[i];
    }
  }
  return lines;
}

// As in `key: >+`, or with all that may surround it, `key: &anchor >2+  # comment`.
bool opens_folded_keep(std::string_view line) {
  line = trim(line.substr(0, line.find(" #")));
  const size_t mark = line.rfind(" >");
  if (mark == std::string_view::npos || line.starts_with('#')) return false;
  const std::string_view style = line.substr(mark + 2);
  return trim(line.substr(0, std::min(mark, line.find(" &")))).ends_with(':') &&
         style.find('+') != std::string_view::npos && style.find_first_not_of("+123456789") == std::string_view::npos;
}

// The YAML parser loses the trailing blank lines that this style is meant to keep.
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
    if (depth > kMaxJsonDepth) return false;  // what is left is refused for its depth
    return event != OrderedJson::parse_event_t::key || depth < 3 || (key != "vocab" && key != "str2freq");
  };
  return dump_json(OrderedJson::parse(text, keeps), 4);
}

}  // namespace

std::string read_config_file(const std::string& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string bytes;
  for (std::array<char, 1 << 16> block{}; stream && bytes.size() <= kMaxFileBytes;) {
    bytes.append(block.data(), stream.read(block.data(), block.size()).gcount());
  }
  if (!stream.is_open() || stream.bad()) {
    throw ConfigError("{}: cannot read the config: {}. Check the path given to --config.", file,
                      std::generic_category().message(errno));
  }
  return bytes;
}

fs::path config_folder(const std::string& file) {
  const bool is_stream = file.starts_with("/dev/fd/") || file == "/dev/stdin" || !fs::is_regular_file(file);
  return is_stream ? fs::path() : fs::path(file).parent_path();
}

Node parse_config_text(const std::string& bytes, Findings& findings) {
  const std::string text = bytes.size() > kMaxFileBytes ? bytes : without_vocabulary(decode(bytes, findings));
  if (text.size() > kMaxYamlBytes) {
    fail(findings, 0,
         fmt::format("is larger than {}, the most for a config. Data goes in --dataset.", format_bytes(kMaxYamlBytes)));
  }
  const std::vector<std::string> lines = split_lines(text);
  refuse_folded_keep(lines, findings);
  Node root = parse_yaml(join(lines, "\n"), {}, findings);
  if (!root.is_map()) {
    fail(findings, 0,
         fmt::format("must hold keys such as base_model, but holds {}. configs/qlora.yaml is an example.",
                     root.brief()));
  }
  root.origin.line = 0;  // a missing top-level key belongs to no line
  return root;
}

}  // namespace finetune
