#include "config/kinds.h"

#include <cmath>
#include <map>

#include "base/regex.h"

namespace finetune::kinds {
namespace {

// Decimal, in any of YAML's spellings: 1e-4, 1.e-8, .5, +3, 10_000.
std::optional<double> parse_number(std::string_view text) {
  std::string digits(trim(text));
  if (digits.starts_with('_')) return std::nullopt;
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  const auto value = spelled_number<double>(digits);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<int64_t> read_byte_size(const Node& node) {
  constexpr double kLeast = 1 << 10;  // a smaller bare number was meant in some other unit
  constexpr double kMost = 0x1p53;
  std::map<std::string, double> units = {{"", 1}, {"b", 1}};
  for (const auto& [prefix, power] : Names<int>{{"k", 1}, {"m", 2}, {"g", 3}, {"t", 4}}) {
    units[prefix + "b"] = std::pow(1000.0, power);
    units[prefix] = units[prefix + "i"] = units[prefix + "ib"] = std::pow(1024.0, power);
  }
  const size_t unit_start = node.text.find_last_of("0123456789.") + 1;
  const double count = parse_number(node.text.substr(0, unit_start)).value_or(0);
  const double bytes = count * units[ascii_lower(trim(node.text.substr(unit_start)))];  // 0 for an unknown unit
  return bytes < kLeast || bytes > kMost ? std::nullopt : std::optional(static_cast<int64_t>(bytes));
}

OrderedJson write_byte_size(int64_t bytes) {
  if (bytes % (1 << 30) == 0) return fmt::format("{}GiB", bytes >> 30);
  if (bytes % (1 << 20) == 0) return fmt::format("{}MiB", bytes >> 20);
  return bytes;
}

std::map<std::string, std::string> ludwig_presets() {
  std::map<std::string, std::string> presets = {
      {"mistral-7b", "mistralai/Mistral-7B-v0.1"},
      {"mistral-7b-instruct", "mistralai/Mistral-7B-Instruct-v0.1"},
      {"mixtral-8x7b", "mistralai/Mixtral-8x7B-v0.1"},
      {"mixtral-8x7b-instruct", "mistralai/Mixtral-8x7B-Instruct-v0.1"},
  };
  const auto add = [&](const std::string& owner, const std::vector<std::string>& names, const char* suffix = "") {
    for (const std::string& name : names) presets[name] = owner + "/" + name + suffix;
  };
  for (const std::string size : {"7b", "13b", "70b", "7b-chat", "13b-chat", "70b-chat"})
    presets["llama-2-" + size] = "meta-llama/Llama-2-" + size + "-hf";
  for (const std::string size : {"7b", "13b", "34b"}) {
    presets["codellama-" + size] = "codellama/CodeLlama-" + size + "-hf";
    presets["codellama-" + size + "-instruct"] = "codellama/CodeLlama-" + size + "-Instruct-hf";
  }
  add("lmsys", {"vicuna-7b", "vicuna-13b"}, "-v1.3");
  add("HuggingFaceH4", {"zephyr-7b-alpha", "zephyr-7b-beta"});
  add("bigscience", {"bloomz-3b", "bloomz-7b1"});
  add("facebook", {"opt-350m", "opt-1.3b", "opt-6.7b"});
  add("microsoft", {"phi-1", "phi-1_5", "phi-2"});
  add("EleutherAI", {"gpt-neo-2.7B", "gpt-j-6b", "pythia-2.8b", "pythia-12b"});
  return presets;
}

std::string absolute_in(const fs::path& folder, const std::string& path) {
  const auto home = environment("HOME");
  const fs::path whole =
      fs::absolute(home && path.starts_with("~/") ? fs::path(*home + path.substr(1)) : folder / path);
  // Dropping `..` from the text would go astray after a symbolic link, so the system resolves the path up to there.
  fs::path result;
  for (const fs::path& part : whole) {
    if (part == "." || part.empty()) continue;
    std::error_code missing;
    const fs::path parent = part == ".." ? fs::canonical(result / part, missing) : fs::path();
    result = parent.empty() ? result / part : parent;
  }
  return result.string();
}

std::optional<std::string> read_folder_or_hub_id(const Node& node, const fs::path& config_folder) {
  const std::string& name = node.text;
  if (name.empty()) return std::nullopt;
  std::error_code unreachable;
  std::string here = absolute_in({}, name);
  if (fs::exists(here, unreachable)) return here;
  std::string beside_config = absolute_in(config_folder, name);
  if (!node.from_flag() && fs::exists(beside_config, unreachable)) return beside_config;
  return name.starts_with('.') || name.starts_with('~') ? here : name;
}

// A single value counts as a list of one, and null as an empty list.
std::vector<Node> as_list(const Node& node) {
  return node.is_list() || node.is_null() ? node.children : std::vector{node};
}

using ModuleNames = std::vector<std::string>;

std::optional<ModuleNames> read_modules(const Node& node) {
  const auto is_module = [](const std::string& name) {
    return std::ranges::all_of(
        name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-'; });
  };
  std::optional<ModuleNames> names = read_each(as_list(node), name());
  if (!names || (names->empty() && node.is_list()) || !std::ranges::all_of(*names, is_module)) return std::nullopt;
  if (std::ssize(*names) - std::ranges::count(*names, "lm_head") > 1 && std::ranges::count(*names, "all-linear") > 0)
    throw ConfigError("`all-linear` already names every projection. Give it alone, or list the modules.");
  return names;
}

using LayerRange = std::array<int64_t, 2>;
using Sizes = std::vector<std::optional<int64_t>>;

void refuse_host_devices(const Node& node) {
  for (const std::string& word : {node.name, node.text}) {
    if (ascii_lower(word) != "cpu" && ascii_lower(word) != "disk") continue;
    throw ConfigError(
        "layers cannot be placed on `{}`: every layer trains on its rank's device. Remove the entry; to save "
        "memory, use quantization, more GPUs or trainer.memory_limit.",
        word);
  }
  for (const Node& child : node.children) refuse_host_devices(child);
}

// The entries of a list, or of a map from 0 or cuda:0, by device. A device that is left out has a null entry.
std::optional<std::vector<Node>> by_device(const Node& node) {
  constexpr int64_t kLastDevice = 4095;
  refuse_host_devices(node);
  if (node.children.empty()) return std::nullopt;
  std::vector<Node> entries;
  for (const Node& child : node.children) {
    const std::string index =
        child.name.starts_with("cuda:") ? child.name.substr(child.name.find(':') + 1) : child.name;
    const auto device = integer(0, kLastDevice).read(Node::scalar(index));
    if (!device) return std::nullopt;
    entries.resize(std::max<size_t>(entries.size(), *device + 1));
    if (!entries[*device].is_null()) throw ConfigError("device {} is named twice. Keep only one.", *device);
    entries[*device] = child;
  }
  return entries;
}

// 0-15, [0, 15], or a single layer.
std::optional<LayerRange> read_range(const Node& node) {
  std::vector<std::string> ends = node.is_scalar() ? split(node.text, '-') : std::vector<std::string>();
  for (const Node& child : node.children) ends.push_back(child.text);
  if (node.is_map() || ends.empty() || ends.size() > 2) return std::nullopt;
  const auto first = integer(0).read(Node::scalar(ends.front()));
  const auto last = integer(0).read(Node::scalar(ends.back()));
  if (!first || !last || *last < *first) return std::nullopt;
  return LayerRange{*first, *last};
}

std::optional<std::vector<LayerRange>> read_device_map(const Node& node) {
  std::vector<LayerRange> ranges;
  if (node.is_null() || is_word(node, "balanced") || is_word(node, "auto")) return ranges;
  const auto entries = by_device(node);
  if (!entries) return std::nullopt;
  for (const Node& entry : *entries) {
    const auto range = read_range(entry);
    if (!range) return std::nullopt;
    const int64_t next = ranges.empty() ? 0 : ranges.back()[1] + 1;
    if ((*range)[0] != next) {
      throw ConfigError("device {} must start at layer {}: ranges include both ends and follow each other from 0.",
                        ranges.size(), next);
    }
    ranges.push_back(*range);
  }
  return ranges;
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

Node to_node(const OrderedJson& value) {
  if (value.is_null()) return {};
  if (value.is_primitive())
    return {.type = Node::Type::Scalar, .text = json_as_text(value), .quoted = value.is_string()};
  Node node{.type = value.is_array() ? Node::Type::List : Node::Type::Map};
  for (const auto& [name, item] : value.items()) node.children.emplace_back(to_node(item)).name = name;
  return node;
}

bool is_word(const Node& node, std::string_view word) {
  if (word == "null" && (node.is_null() || ascii_lower(node.text) == "none")) return true;
  return node.is_scalar() && ascii_lower(trim(node.text)) == word;
}

void refuse_unsupported(const Node& node, const std::vector<std::string>& unsupported, const std::string& description) {
  if (std::ranges::any_of(unsupported, [&](const std::string& word) { return is_word(node, word); }))
    throw ConfigError("Ludwig's {} is not supported. Use {}.", node.brief(), description);
}

Kind<bool> boolean() { return {"`true` or `false`", enumeration<bool>({"false|no|off", "true|yes|on"}).read}; }

Kind<int64_t> integer(int64_t lowest, int64_t highest) {
  const auto read = [=](const Node& node) -> std::optional<int64_t> {
    const auto value = parse_number(node.text);
    if (!value || *value != std::floor(*value) || *value < static_cast<double>(lowest)) return std::nullopt;
    if (*value <= static_cast<double>(highest)) return static_cast<int64_t>(*value);
    throw ConfigError("{} is too large. The most is {}.", node.brief(), highest);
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

Kind<std::string> file_path(const fs::path& folder) {
  return {"a path", [=](const Node& node) -> std::optional<std::string> {
            if (node.text.empty()) return std::nullopt;
            if (node.text == "-" || node.text.find("://") != std::string::npos) return node.text;
            return absolute_in(node.from_flag() ? fs::path() : folder, node.text);
          }};
}

Kind<Paths> file_paths(const fs::path& folder) {
  const auto read = [=](const Node& node) { return read_each(as_list(node), file_path(folder)); };
  const auto write = [](const Paths& paths) {
    return paths.size() == 1 ? OrderedJson(paths[0]) : any_list_of(name()).write(paths);
  };
  return {"a path, a list of paths, or `null`", read, write};
}

Kind<std::string> folder_or_hub_id(const fs::path& folder) {
  return {"a folder or a Hugging Face id", [=](const Node& node) { return read_folder_or_hub_id(node, folder); }};
}

Kind<std::string> model_name(const fs::path& folder) {
  return {"a folder, a GGUF file, a Hugging Face id or one of Ludwig's presets", [=](const Node& node) {
            const auto presets = ludwig_presets();
            return presets.contains(node.text) ? presets.at(node.text) : read_folder_or_hub_id(node, folder);
          }};
}

Kind<std::string> score_name(const Kind<std::string>& others) {
  return {fmt::format("{}, `{}`, `{}PATH`", others.description, join({kTaskScores.begin(), kTaskScores.end()}, "`, `"),
                      kFieldScore),
          [=](const Node& node) {
            const std::string word = is_field_score(node.text) ? node.text : ascii_lower(node.text);
            return is_task_score(word) ? std::optional(word) : others.read(node);
          }};
}

Kind<ModuleNames> target_modules() {
  return {"a list of module names such as `[q_proj, v_proj]`, `all-linear`, or `null`", read_modules,
          any_list_of(name()).write};
}

Kind<ModuleNames> target_parameters() {
  return {"a list of parameter names such as `[experts.gate_up_proj, experts.down_proj]`, or `null`", read_modules,
          any_list_of(name()).write};
}

Kind<ModuleNames> saved_modules() {
  const auto read = [](const Node& node) {
    const std::optional<ModuleNames> names = read_modules(node);
    const auto is_embedding = [](const std::string& name) { return name == "embed_tokens" || name == "lm_head"; };
    for (const std::string& name : names.value_or(ModuleNames())) {
      if (is_embedding(name)) continue;
      throw ConfigError(
          "`{}` cannot be trained in full. The decoder's layers, a vision tower and its connector are frozen. Name "
          "only embed_tokens or lm_head.",
          utf8_prefix(name, 200));
    }
    return names;
  };
  return {"a list of `embed_tokens`, `lm_head` or both, or `null`", read, any_list_of(name()).write};
}

template <typename T>
Kind<ModulePatterns> module_patterns(const Kind<T>& values) {
  const auto read = [values](const Node& node) -> std::optional<ModulePatterns> {
    if (!node.is_null() && !node.is_map()) return std::nullopt;
    ModulePatterns patterns;
    for (const Node& entry : node.children) {
      const std::optional<T> value = values.read(entry);
      if (!value) return std::nullopt;
      const Regex checked(entry.name);  // throws if the pattern is malformed
      patterns.emplace_back(entry.name, *value);
    }
    return patterns;
  };
  const auto write = [](const ModulePatterns& patterns) {
    OrderedJson map;
    for (const auto& [pattern, value] : patterns) map[pattern] = static_cast<T>(value);
    return map;
  };
  const std::string keys = "a map such as `{v_proj: 32}`, from a regular expression for the end of a module's path to ";
  return {keys + values.description, read, write};
}
template Kind<ModulePatterns> module_patterns(const Kind<double>& values);
template Kind<ModulePatterns> module_patterns(const Kind<int64_t>& values);

Kind<std::vector<LayerRange>> device_map() {
  return {"`balanced`, or each device's layers, such as `{0: 0-15, 1: 16-31}`", read_device_map,
          [](const std::vector<LayerRange>& map) { return map.empty() ? OrderedJson("balanced") : OrderedJson(map); }};
}

Kind<Sizes> device_memory() {
  const auto read = [](const Node& node) {
    const auto entries = node.is_null() ? std::vector<Node>() : by_device(node);
    return entries ? read_each(*entries, optional(byte_size())) : std::nullopt;
  };
  const auto write = [](const Sizes& sizes) {
    OrderedJson list;
    for (const auto& size : sizes) list.push_back(optional(byte_size()).write(size));
    return list;
  };
  return {"a size for each device, such as `{0: 10GiB, 1: 22GiB}`, or `null`", read, write};
}

}  // namespace finetune::kinds
