#include "config/config_file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "base/strings.h"
#include "config/yaml.h"

namespace finetune {
namespace {

using namespace std::string_view_literals;

[[noreturn]] void fail(const Findings& findings, int line, std::string_view message) {
  throw ConfigError("{}", findings.locate({.line = line}, message));
}

std::optional<std::string> convert(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string text(3 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  text.resize(text.size() - out_left);
  return in_left == 0 ? std::optional(text) : std::nullopt;
}

// A config starts with a byte-order mark or an ASCII character, so its first bytes tell the wide encodings apart.
const char* guess_encoding(std::string_view bytes) {
  if (bytes.size() < 4) return "UTF-8";
  if (bytes.starts_with("\0\0"sv)) return "UTF-32BE";
  if (bytes.substr(2, 2) == "\0\0"sv) return "UTF-32LE";
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') return "UTF-16BE";
  if (bytes.starts_with("\xFF\xFE") || bytes[1] == '\0') return "UTF-16LE";
  return "UTF-8";
}

std::string decode(const std::string& bytes, Findings& findings) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string encoding = guess_encoding(bytes);
  std::optional<std::string> text = convert(bytes, encoding.c_str());
  if (!text && encoding == "UTF-8" && !bytes.starts_with(kByteOrderMark)) {
    text = convert(bytes, "WINDOWS-1252");
    findings.warning({}, "is not UTF-8, and was read as Windows-1252. If its letters look wrong, save it as UTF-8.");
  }
  // The YAML parser takes 0x04 for the end of the file.
  if (!text || text->find_first_of("\0\x04"sv) != std::string::npos) {
    fail(findings, 0, "is not a text file. Save the config as YAML in UTF-8.");
  }
  return text->substr(text->starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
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

// YAML forbids indenting with tabs. Where only tabs indent, the meaning is clear; beside spaces, it depends on their
// width.
void expand_tab_indents(std::vector<std::string>& lines, Findings& findings) {
  const auto indented_by = [&](char blank) {
    return std::ranges::find_if(lines, [blank](const std::string& line) {
      return line.starts_with(blank) && !trim(line).empty() && !trim(line).starts_with('#');
    });
  };
  const auto tabbed = indented_by('\t');
  if (tabbed == lines.end()) return;
  const auto line_number = static_cast<int>(tabbed - lines.begin()) + 1;
  if (indented_by(' ') != lines.end()) {
    fail(findings, line_number, "is indented with a tab, and other lines with spaces. Replace the tabs with spaces.");
  }
  findings.note({.line = line_number}, "each tab that indents a line was read as two spaces.");
  for (std::string& line : lines) {
    const size_t tabs = std::min(line.find_first_not_of('\t'), line.size());
    line.replace(0, tabs, 2 * tabs, ' ');
  }
}

// The YAML parser loses the trailing blank lines that this style is meant to keep.
void refuse_folded_keep(const std::vector<std::string>& lines, Findings& findings) {
  for (int i = 0; i < std::ssize(lines); ++i) {
    if (!trim(lines[i]).ends_with(": >+")) continue;
    findings.error({.line = i + 1}, "text in the style `>+` cannot be read. Use `|+`, `>` or double quotes.");
  }
}

// The YAML parser rejects the surrogate pairs in which JSON writers spell emoji, so those are written out first.
std::string unescape_json(const std::string& text) {
  if (ascii_lower(text).find("\\ud8") == std::string::npos || !Json::accept(text)) return text;
  std::string plain;
  for (size_t i = 0; i < text.size();) {
    const bool pair =
        text[i] == '\\' && text[i + 1] == 'u' && std::stoi(text.substr(i + 2, 2), nullptr, 16) / 4 == 0x36;
    const std::string part = text.substr(i, pair ? 12 : text[i] == '\\' ? 2 : 1);
    plain += pair ? Json::parse('"' + part + '"').get<std::string>() : part;
    i += part.size();
  }
  return plain;
}

}  // namespace

std::string read_config_file(const std::string& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string bytes(kMaxYamlBytes + 1, '\0');
  if (stream) stream.read(bytes.data(), std::ssize(bytes));
  if (!stream.is_open() || stream.bad()) {
    throw ConfigError("{}: cannot read the config: {}. Check the path given to --config.", file,
                      std::generic_category().message(errno));
  }
  bytes.resize(stream.gcount());
  return bytes;
}

fs::path config_folder(const std::string& file) {
  const bool is_stream = file.starts_with("/dev/fd/") || file == "/dev/stdin" || !fs::is_regular_file(file);
  return is_stream ? fs::path() : fs::path(file).parent_path();
}

Node parse_config_text(const std::string& bytes, Findings& findings) {
  if (bytes.size() > kMaxYamlBytes) {
    fail(findings, 0,
         fmt::format("is larger than {}, the most for a config. Data goes in --dataset.", format_bytes(kMaxYamlBytes)));
  }
  std::vector<std::string> lines = split_lines(unescape_json(decode(bytes, findings)));
  expand_tab_indents(lines, findings);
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
