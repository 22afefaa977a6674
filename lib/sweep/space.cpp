#include <algorithm>
#include <cmath>
#include <numbers>
#include <regex>

#include "base/log.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "kernels/random.h"
#include "sweep/sweep.h"

namespace finetune {

namespace {

constexpr size_t kMostTrials = 10'000;

// One key of a sweep: either a grid of values, or a way to draw one.
struct Parameter {
  std::string key;
  std::vector<OrderedJson> grid;
  std::function<OrderedJson(uint64_t random_bits)> draw;
};

std::optional<double> to_number(const Node& node) { return kinds::number(kinds::from(-1e300)).read(node); }

OrderedJson tidy(double number) {
  number = std::stod(fmt::format("{:.12g}", number));  // so that 3 * 0.1 gives 0.3
  return number == std::floor(number) && std::abs(number) < 1e15 ? OrderedJson(static_cast<int64_t>(number))
                                                                 : OrderedJson(number);
}

// Scalars that read as numbers or booleans are converted.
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

// Reads the keys of `hyperopt`, or of one of its parameters, and remembers which keys it has read.
class SectionReader {
 public:
  // The caller reads the key `own` itself.
  SectionReader(const Node& section, const char* own, Findings& findings)
      : section_(section), findings_(findings), known_{own} {}

  const Node* find(const std::string& key) {
    known_.push_back(key);
    return section_.has(key) ? section_.find(key) : nullptr;
  }

  template <typename T>
  std::optional<T> get(const std::string& key, const Kind<T>& kind) {
    const Node* node = find(key);
    if (node == nullptr) return std::nullopt;
    try {
      if (std::optional<T> value = kind.read(*node)) return value;
      findings_.error(node->origin, fmt::format("must be {}, not {}.", kind.description, node->brief()));
    } catch (const ConfigError& error) {
      findings_.error(node->origin, error.what());
    }
    return std::nullopt;
  }

  double number(const char* key, std::optional<double> fallback = std::nullopt) {
    const Node* node = find(key);
    const std::optional<double> value = node != nullptr ? to_number(*node) : fallback;
    if (!value) fail(fmt::format("needs a number for `{}`.", key));
    return value.value_or(1);
  }

  std::vector<OrderedJson> list(const char* key) {
    const Node* node = find(key);
    if (node != nullptr && node->is_list() && !node->children.empty())
      return to_value(*node).get<std::vector<OrderedJson>>();
    fail(fmt::format("needs a list of values for `{}`.", key));
    return {nullptr};
  }

  void fail(const std::string& message) { findings_.error(section_.origin, message); }

  void refuse_unread(const Node& node, const char* message, const std::string& path = "") {
    for (const Node& child : node.children) {
      const std::string key = join_key(path, child.name);
      if (std::ranges::count(known_, key) > 0) continue;
      const bool is_section =
          std::ranges::any_of(known_, [&](const std::string& known) { return known.starts_with(key + "."); });
      is_section && !child.is_scalar() ? refuse_unread(child, message, key) : findings_.error(child.origin, message);
    }
  }

 private:
  const Node& section_;
  Findings& findings_;
  std::vector<std::string> known_;
};

// Ray Tune's distributions: [q][log]uniform, [q][log]randint and [q]randn. Only a quantised whole number can equal
// `upper`.
std::function<OrderedJson(uint64_t)> read_distribution(SectionReader& reader, bool quantised, bool logarithmic,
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
  if (logarithmic) reader.number("base", 10);  // accepted, though the base does not change the distribution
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

// An entry of hyperopt.parameters.
Parameter read_parameter(const Node& entry, Findings& findings) {
  SectionReader reader(entry, "space", findings);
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
  reader.refuse_unread(entry, "is not a key of this space. Remove it.");
  return parameter;
}

// Fills in how the trials are run and ranked. Returns the number of samples, if the section gives one.
std::optional<int64_t> read_settings(const Node& section, Findings& findings, SearchSpace& space) {
  using namespace kinds;
  SectionReader reader(section, "parameters", findings);
  Names<std::string> metrics;
  for (const char* name : {"loss", "perplexity", "accuracy", "f1_macro", "preference_accuracy", "reward"})
    metrics.emplace_back(name, name);
  space.metric = reader.get("metric", score_name(choice(metrics))).value_or("loss");
  space.minimise = reader.get("goal", choice<bool>({{"minimize", true}, {"maximize", false}}))
                       .value_or(space.metric == "loss" || space.metric == "perplexity");
  space.split = reader.get(
      "split", choice<std::string>({{"training", "training"}, {"validation", "validation"}, {"test", "test"}}));
  reader.get("output_feature", name());  // ignored, since a config has only one
  reader.get("search_alg.type",
             choice<int>({{"variant_generator", 0}, {"random", 1}}, {"hyperopt", "optuna", "bohb", "ax", "bayesopt"}));
  reader.get("executor.scheduler.type",
             choice<int>({{"fifo", 0}}, {"async_hyperband", "asha", "hyperband", "median_stopping_rule", "pbt"}));
  space.most_at_once =
      reader.get("executor.max_concurrent_trials", optional(integer(1), "auto")).value_or(std::nullopt);
  space.time_budget = reader.get("executor.time_budget_s", number(above(0)));
  const std::optional<int64_t> samples = reader.get("executor.num_samples", integer(1, kMostTrials));
  for (const char* key : {"executor.type", "executor.cpu_resources_per_trial", "executor.gpu_resources_per_trial"}) {
    if (const Node* node = reader.find(key)) findings.note(node->origin, "no effect here.");
  }
  reader.refuse_unread(section, "is not a key that a sweep can obey. Remove it; docs/sweeps.md lists the keys.");
  return samples;
}

Parameter read_grid_flag(const std::string& assignment, Findings& findings) {
  const size_t equals = assignment.find('=');
  Parameter parameter{std::string(trim(assignment.substr(0, equals)))};
  if (equals != std::string::npos) {
    const Node values = parse_yaml("[" + assignment.substr(equals + 1) + "]", {0, "--grid", parameter.key}, findings);
    if (values.is_list()) parameter.grid = to_value(values).get<std::vector<OrderedJson>>();
  }
  if (parameter.grid.empty())
    throw ConfigError("--grid: must be KEY=A,B, such as adapter.r=8,16, not `{}`.", assignment);
  return parameter;
}

// Ludwig's key `.` stands for whole parts of a config.
void assign(OrderedJson& trial, const std::string& key, const OrderedJson& value, bool nested) {
  if (!nested || !value.is_object()) {
    trial[key] = value;
    return;
  }
  for (const auto& [name, inner] : value.items()) assign(trial, join_key(key, name), inner, nested);
}

// Each sample runs the whole grid, with the last key varying fastest. Each trial draws its own random values.
std::vector<OrderedJson> list_trials(const std::vector<Parameter>& parameters, size_t samples, uint64_t seed) {
  size_t count = samples;
  for (const Parameter& parameter : parameters) {
    count *= std::max<size_t>(parameter.grid.size(), 1);
    if (count > kMostTrials) throw ConfigError("the sweep has more than {} trials. Give fewer values.", kMostTrials);
  }
  std::vector<OrderedJson> trials(count, OrderedJson::object());
  for (size_t index = 0; index < count; ++index) {
    size_t stride = count / samples;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto& [key, grid, draw] = parameters[i];
      stride /= std::max<size_t>(grid.size(), 1);
      const OrderedJson value = draw ? draw(kernels::hash_combine(kernels::hash_combine(seed, index), i))
                                     : grid[index / stride % grid.size()];
      assign(trials[index], key == "." ? "" : key, value, key == ".");
    }
  }
  return trials;
}

}  // namespace

void ask_for_metric(const SearchSpace& space, ConfigSource& source) {
  Findings ignored("the config");  // check_config reports these
  const Node root = read_config_tree(source, ignored);
  const Node* type = root.find("trainer.type");
  const bool has_rewards = type != nullptr && std::ranges::any_of(kObjectives, [&](const ObjectiveTraits& traits) {
                             return traits.samples() && kinds::is_word(*type, traits.name);
                           });
  if (!is_task_score(space.metric) && (space.metric != "reward" || has_rewards)) return;
  const auto set = [&](const char* key, const OrderedJson& value) {
    source.overrides.push_back({key, kinds::to_node(value), "hyperopt.metric"});
  };
  const std::string split = space.split.value_or("validation");
  if (!root.has("trainer.validation_metric") && split == "validation")
    return set("trainer.validation_metric", space.metric);
  OrderedJson splits =
      root.has("trainer.generate_on") ? kinds::to_json(*root.find("trainer.generate_on")) : OrderedJson::array();
  if (splits.is_array() && std::count(splits.begin(), splits.end(), split) == 0) splits.push_back(split);
  set("trainer.generate_on", splits);
}

SearchSpace read_space(const ConfigSource& source, const std::vector<std::string>& grid) {
  Findings findings(source.text ? source.name : source.file);
  Findings ignored = findings;  // each trial's own check reports the problems outside `hyperopt`
  const Node root = read_config_tree(source, ignored);
  const Node section = root.has("hyperopt") ? *root.find("hyperopt") : Node();
  SearchSpace space;
  const std::optional<int64_t> samples = read_settings(section, findings, space);

  std::vector<Parameter> parameters;
  for (const Node& entry : section.has("parameters") ? section.find("parameters")->children : std::vector<Node>())
    parameters.push_back(read_parameter(entry, findings));
  for (const std::string& assignment : grid) {
    Parameter parameter = read_grid_flag(assignment, findings);
    if (std::erase_if(parameters, [&](const Parameter& other) { return other.key == parameter.key; }) > 0)
      findings.note(fmt::format("--grid: replaces the earlier values of {}.", parameter.key));
    parameters.push_back(std::move(parameter));
  }
  findings.throw_if_errors();
  if (parameters.empty())
    throw ConfigError("there is nothing to sweep. Pass --grid KEY=A,B, or add hyperopt.parameters to the config.");
  for (const std::string& note : findings.notes()) log::write(log::Level::Note, note);

  const bool any_grid = std::ranges::any_of(parameters, [](const Parameter& parameter) { return !parameter.draw; });
  const auto seed =
      root.has("random_seed") ? kinds::integer(0, 0xFFFFFFFF).read(*root.find("random_seed")) : std::nullopt;
  space.seed = seed.value_or(42);
  space.trials = list_trials(parameters, samples.value_or(any_grid ? 1 : 10), space.seed);
  return space;
}

}  // namespace finetune
