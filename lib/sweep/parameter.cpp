#include "sweep/parameter.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <regex>

#include "base/error.h"
#include "config/kinds.h"
#include "kernels/random.h"

namespace finetune {
namespace {

std::optional<double> to_number(const Node& node) { return kinds::number(kinds::from(-1e300)).read(node); }

OrderedJson tidy(double number) {
  number = std::stod(fmt::format("{:.12g}", number));  // 3 * 0.1 is 0.3
  return number == std::floor(number) && std::abs(number) < 1e15 ? OrderedJson(static_cast<int64_t>(number))
                                                                 : OrderedJson(number);
}

class EntryReader {
 public:
  EntryReader(const Node& entry, Findings& findings) : entry_(entry), findings_(findings) {}

  double number(const char* key, std::optional<double> fallback = std::nullopt) {
    used_.emplace_back(key);
    const std::optional<double> value = entry_.has(key) ? to_number(*entry_.find(key)) : fallback;
    if (!value) fail(fmt::format("needs a number for `{}`.", key));
    return value.value_or(1);
  }

  std::vector<OrderedJson> list(const char* key) {
    used_.emplace_back(key);
    const Node* node = entry_.find(key);
    if (node != nullptr && node->is_list() && !node->children.empty())
      return to_value(*node).get<std::vector<OrderedJson>>();
    fail(fmt::format("needs a list of values for `{}`.", key));
    return {nullptr};
  }

  void fail(const std::string& message) { findings_.error(entry_.origin, message); }

  void refuse_other_keys() {
    for (const Node& child : entry_.children) {
      if (std::ranges::count(used_, child.name) == 0)
        findings_.error(child.origin, "is not a key of this space. Remove it.");
    }
  }

 private:
  const Node& entry_;
  Findings& findings_;
  std::vector<std::string> used_ = {"space"};
};

// Ray Tune's: [q][log]uniform, [q][log]randint and [q]randn. Only a quantised whole number can equal `upper`.
std::function<OrderedJson(uint64_t)> read_distribution(EntryReader& reader, bool quantised, bool logarithmic,
                                                       const std::string& kind) {
  const double q = quantised ? reader.number("q") : 0;
  if (quantised && q <= 0) reader.fail("needs a `q` above 0.");
  const auto rounded = [q](double value) { return q > 0 ? std::round(value / q) * q : value; };
  if (kind == "randn") {
    return [rounded, mean = reader.number("mean", 0), deviation = reader.number("sd", 1)](uint64_t bits) {
      const double angle = 2 * std::numbers::pi * kernels::unit_uniform(kernels::hash_combine(bits, 0));
      return tidy(
          rounded(mean + (deviation * std::sqrt(-2 * std::log(kernels::unit_uniform(bits))) * std::cos(angle))));
    };
  }
  const double lower = reader.number("lower");
  const double upper = reader.number("upper");
  if (logarithmic) reader.number("base", 10);  // which changes nothing in the distribution
  if (lower >= upper || (logarithmic && lower <= 0))
    reader.fail("needs `lower` below `upper`, and above 0 on a log scale.");
  return [=](uint64_t bits) {
    const double part = kernels::unit_uniform(bits);
    const double value = logarithmic ? lower * std::pow(upper / lower, part) : std::lerp(lower, upper, part);
    if (!quantised) return tidy(kind == "randint" ? std::floor(value) : value);
    return tidy(
        std::min(std::max(rounded(value), std::ceil((lower / q) - 1e-9) * q), std::floor((upper / q) + 1e-9) * q));
  };
}

}  // namespace

OrderedJson to_value(const Node& node) {
  if (node.is_null()) return nullptr;
  if (node.is_scalar()) {
    if (node.text == "true" || node.text == "false") return node.text == "true";
    const bool padded =
        node.text.size() > 1 && node.text[0] == '0' && std::isdigit(static_cast<uint8_t>(node.text[1])) != 0;
    const std::optional<double> number = to_number(node);
    return number && !padded ? tidy(*number) : OrderedJson(node.text);
  }
  OrderedJson value = node.is_list() ? OrderedJson::array() : OrderedJson::object();
  for (const Node& child : node.children) (node.is_list() ? value[value.size()] : value[child.name]) = to_value(child);
  return value;
}

Parameter read_parameter(const Node& entry, Findings& findings) {
  EntryReader reader(entry, findings);
  Parameter parameter{entry.name};
  const std::string space = entry.has("space") ? entry.find("space")->text : "";
  std::smatch parts;
  if (space == "grid_search") {
    parameter.grid = reader.list("values");
  } else if (space == "choice") {
    parameter.draw = [values = reader.list("categories")](uint64_t bits) { return values[bits % values.size()]; };
  } else if (std::regex_match(space, parts, std::regex("(q?)((log)?(uniform|randint)|randn)"))) {
    parameter.draw =
        read_distribution(reader, parts.length(1) > 0, parts[3].matched, parts[4].matched ? parts[4].str() : "randn");
  } else {
    reader.fail("needs a `space`: grid_search, choice, [q][log]uniform, [q][log]randint or [q]randn.");
    return parameter;
  }
  reader.refuse_other_keys();
  return parameter;
}

}  // namespace finetune
