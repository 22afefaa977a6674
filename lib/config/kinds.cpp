#include "config/kinds.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace finetune::kinds {
namespace {

// Decimal, in any of YAML's spellings: 1e-4, 1.e-8, .5, +3, 10_000.
std::optional<double> parse_number(std::string_view text) {
  std::string digits(trim(text));
  if (digits.starts_with('_')) return std::nullopt;
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  double value = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc() || stop != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::optional<double> bytes_in_unit(const std::string& unit) {
  constexpr std::string_view kPrefixes = "kmgt";
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = kPrefixes.find(unit[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string rest = unit.substr(1);
  if (rest == "b") return std::pow(1000.0, prefix + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024.0, prefix + 1);
  return std::nullopt;
}

std::optional<int64_t> read_byte_size(const Node& node) {
  constexpr double kLeast = 1 << 10;  // a smaller bare number was meant in some other unit
  constexpr double kMost = 0x1p53;
  const size_t unit_start = node.text.find_last_of("0123456789.") + 1;
  const auto count = parse_number(node.text.substr(0, unit_start));
  const auto unit = bytes_in_unit(ascii_lower(trim(node.text.substr(unit_start))));
  if (!count || !unit || *count * *unit < kLeast || *count * *unit > kMost) return std::nullopt;
  return static_cast<int64_t>(*count * *unit);
}

OrderedJson write_byte_size(int64_t bytes) {
  if (bytes % (1 << 30) == 0) return fmt::format("{}GiB", bytes >> 30);
  if (bytes % (1 << 20) == 0) return fmt::format("{}MiB", bytes >> 20);
  return bytes;
}

}  // namespace

OrderedJson to_json(const Node& node) {
  if (node.is_null()) return nullptr;
  if (node.is_scalar()) {
    if (node.quoted) return node.text;
    if (const std::optional<bool> truth = boolean().read(node)) return *truth;
    const OrderedJson number = OrderedJson::parse(node.text, nullptr, /*allow_exceptions=*/false);
    return number.is_number() ? number : OrderedJson(node.text);
  }
  OrderedJson whole = node.is_list() ? OrderedJson::array() : OrderedJson::object();
  for (const Node& child : node.children) (node.is_list() ? whole[whole.size()] : whole[child.name]) = to_json(child);
  return whole;
}

bool is_word(const Node& node, std::string_view word) {
  if (word == "null" && (node.is_null() || ascii_lower(node.text) == "none")) return true;
  return node.is_scalar() && ascii_lower(trim(node.text)) == word;
}

void refuse_unsupported(const Node& node, const std::vector<std::string>& unsupported, const std::string& description) {
  if (std::ranges::any_of(unsupported, [&](const std::string& word) { return is_word(node, word); })) {
    throw ConfigError("Ludwig's {} is not supported. Use {}.", node.brief(), description);
  }
}

Kind<bool> boolean() {
  const Names<bool> words = {{"true", true}, {"false", false}, {"yes", true},
                             {"no", false},  {"on", true},     {"off", false}};
  return {"`true` or `false`", choice(words).read};
}

Kind<int64_t> integer(int64_t lowest, int64_t highest) {
  const auto read = [=](const Node& node) -> std::optional<int64_t> {
    const auto value = parse_number(node.text);
    if (!value || *value != std::floor(*value) || *value < static_cast<double>(lowest)) return std::nullopt;
    if (*value > static_cast<double>(highest))
      throw ConfigError("{} is too large. The most is {}.", node.brief(), highest);
    return static_cast<int64_t>(*value);
  };
  const std::string top = highest == kLargestCount ? "" : fmt::format(" to {}", highest);
  return {fmt::format("a whole number from {}{}", lowest, top), read};
}

Kind<double> number(Bound lowest, std::optional<Bound> highest) {
  const auto read = [=](const Node& node) -> std::optional<double> {
    const auto value = parse_number(node.text);
    if (!value || (lowest.included ? *value < lowest.value : *value <= lowest.value)) return std::nullopt;
    if (highest && (highest->included ? *value > highest->value : *value >= highest->value)) return std::nullopt;
    return value;
  };
  std::string description = fmt::format("a number {} {}", lowest.included ? "from" : "above", lowest.value);
  if (highest) description += fmt::format(" {} {}", highest->included ? "up to" : "and below", highest->value);
  return {description, read};
}

Kind<int64_t> byte_size() { return {"a size such as `15GiB` or `500MB`", read_byte_size, write_byte_size}; }

Kind<std::string> text() {
  return {"text", [](const Node& node) -> std::optional<std::string> {
            if (node.is_scalar()) return node.text;
            if (node.is_null()) return std::nullopt;
            throw ConfigError("must be text, but YAML reads it as {}. Put it in quotes.", node.brief());
          }};
}

Kind<std::string> name() {
  return {"a name", [](const Node& node) { return node.text.empty() ? std::nullopt : std::optional(node.text); }};
}

Kind<std::string> variables() {
  const auto read = [](const Node& node) -> std::optional<std::string> {
    if (!node.is_null() && !node.is_map()) return std::nullopt;
    return node.children.empty() ? "" : dump_json(to_json(node));
  };
  return {"a map such as `{enable_thinking: false}`, or `null`", read,
          [](const std::string& json) { return json.empty() ? OrderedJson() : OrderedJson::parse(json); }};
}

}  // namespace finetune::kinds
