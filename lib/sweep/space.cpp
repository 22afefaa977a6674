#include "sweep/space.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "kernels/random.h"
#include "sweep/parameter.h"

namespace finetune {
namespace {

constexpr size_t kMostTrials = 10'000;

// Reads the keys of the section, and knows which it has not.
class SectionReader {
 public:
  SectionReader(const Node& section, Findings& findings) : section_(section), findings_(findings) {}

  template <typename T>
  std::optional<T> get(const std::string& key, const Kind<T>& kind) {
    known_.push_back(key);
    if (!section_.has(key)) return std::nullopt;
    const Node& node = *section_.find(key);
    std::optional<T> value;
    try {
      value = kind.read(node);
    } catch (const ConfigError& error) {
      findings_.error(node.origin, error.what());
    }
    if (!value) findings_.error(node.origin, fmt::format("must be {}, not {}.", kind.description, node.brief()));
    return value;
  }

  void pass_over(const std::string& key) {
    known_.push_back(key);
    if (section_.has(key)) findings_.note(section_.find(key)->origin, "no effect here.");
  }

  void refuse_unknown(const Node& node, const std::string& path) {
    for (const Node& child : node.children) {
      const std::string key = join_key(path, child.name);
      if (key == "parameters" || std::ranges::count(known_, key) > 0) continue;
      const bool is_section =
          std::ranges::any_of(known_, [&](const std::string& known) { return known.starts_with(key + "."); });
      if (is_section && !child.is_scalar()) {
        refuse_unknown(child, key);
      } else {
        findings_.error(child.origin, "is not a key that a sweep can obey. Remove it; docs/sweeps.md lists the keys.");
      }
    }
  }

 private:
  const Node& section_;
  Findings& findings_;
  std::vector<std::string> known_;
};

// Gives the number of samples, if the section names it.
std::optional<int64_t> read_settings(const Node& section, Findings& findings, SearchSpace& space) {
  using namespace kinds;
  SectionReader reader(section, findings);
  Names<std::string> metrics;
  for (const char* name : {"loss", "perplexity", "accuracy", "f1_macro", "preference_accuracy", "reward"})
    metrics.emplace_back(name, name);
  space.metric = reader.get("metric", choice(metrics)).value_or("loss");
  space.minimise = reader.get("goal", choice<bool>({{"minimize", true}, {"maximize", false}}))
                       .value_or(space.metric == "loss" || space.metric == "perplexity");
  space.split = reader.get(
      "split", choice<std::string>({{"training", "training"}, {"validation", "validation"}, {"test", "test"}}));
  reader.get("output_feature", name());  // there is only one
  reader.get("search_alg.type",
             choice<int>({{"variant_generator", 0}, {"random", 1}}, {"hyperopt", "optuna", "bohb", "ax", "bayesopt"}));
  reader.get("executor.scheduler.type",
             choice<int>({{"fifo", 0}}, {"async_hyperband", "asha", "hyperband", "median_stopping_rule", "pbt"}));
  space.most_at_once =
      reader.get("executor.max_concurrent_trials", optional(integer(1), "auto")).value_or(std::nullopt);
  space.time_budget = reader.get("executor.time_budget_s", number(above(0)));
  const std::optional<int64_t> samples = reader.get("executor.num_samples", integer(1, kMostTrials));
  for (const char* key : {"executor.type", "executor.cpu_resources_per_trial", "executor.gpu_resources_per_trial"})
    reader.pass_over(key);
  reader.refuse_unknown(section, "");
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

// Each sample goes through the whole grid, the last key fastest, and each trial draws afresh.
std::vector<OrderedJson> expand(const std::vector<Parameter>& parameters, size_t samples, uint64_t seed) {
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

SearchSpace read_space(const ConfigSource& source, const std::vector<std::string>& grid) {
  Findings earlier(source.text ? "--config_str" : source.file);  // the trials' own checks repeat these
  Findings findings = earlier;
  const Node root = read_config_tree(source, earlier);
  const Node section = root.has("hyperopt") ? *root.find("hyperopt") : Node();
  SearchSpace space;
  const std::optional<int64_t> samples = read_settings(section, findings, space);

  std::vector<Parameter> parameters;
  for (const Node& entry : section.has("parameters") ? section.find("parameters")->children : std::vector<Node>()) {
    parameters.push_back(read_parameter(entry, findings));
  }
  for (const std::string& assignment : grid) {
    Parameter parameter = read_grid_flag(assignment, findings);
    if (std::erase_if(parameters, [&](const Parameter& other) { return other.key == parameter.key; }) > 0) {
      findings.note(fmt::format("--grid: replaces the earlier values of {}.", parameter.key));
    }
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
  space.trials = expand(parameters, samples.value_or(any_grid ? 1 : 10), space.seed);
  return space;
}

}  // namespace finetune
