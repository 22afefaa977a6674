#include "train/advice.h"

#include "base/log.h"
#include "base/strings.h"
#include "data/order.h"

namespace finetune {
namespace {

// What a change may alter.
struct Attempt {
  Config config;
  int ranks;
  int64_t longest_row;
};

struct Change {
  std::string description;
  std::function<void(Attempt&)> apply;
};

// Changes to one setting, from the mildest to the strongest.
using Remedy = std::vector<Change>;

constexpr int64_t kLowestAdvisedRank = 4;
constexpr int64_t kRowUnit = 64;
constexpr int kMostAdvisedGpus = 64;
constexpr int kGpusOfAMachine = 8;
constexpr std::array kDividing = {BackendType::Fsdp, BackendType::Pipeline};

Change divide_model(BackendType type, int ranks, std::string description) {
  return {std::move(description), [=](Attempt& attempt) {
            attempt.config.backend = {.type = type, .replicas = attempt.config.backend.replicas};
            attempt.ranks = ranks;
          }};
}

// In the order of how much each changes what the run learns. Those down to the precision change only rounding.
std::vector<Remedy> remedies_for(const Job& job, const Attempt& start) {
  const Config& config = job.config;
  std::vector<Remedy> remedies;
  const auto add = [&](bool applies, const char* description, void (*apply)(Config&)) {
    if (applies) remedies.push_back({{description, [apply](Attempt& attempt) { apply(attempt.config); }}});
  };
  add(config.trainer.recompute != Recompute::Auto, "trainer.recompute: auto",
      [](Config& own) { own.trainer.recompute = Recompute::Auto; });
  add(config.trainer.pass_tokens.has_value(), "trainer.pass_tokens: auto",
      [](Config& own) { own.trainer.pass_tokens.reset(); });
  add(job.hardware.gpu && config.trainer.offload_base.has_value(), "trainer.offload_base: auto",
      [](Config& own) { own.trainer.offload_base.reset(); });
  remedies.emplace_back();
  for (int64_t replicas = config.backend.replicas - 1; replicas > 0; --replicas) {
    if (job.hardware.ranks % replicas != 0) continue;
    remedies.back().push_back({fmt::format("backend.replicas: {}", replicas),
                               [replicas](Attempt& attempt) { attempt.config.backend.replicas = replicas; }});
  }
  for (const BackendType type : kDividing) {
    if (start.ranks > 1 && type != config.backend.type)
      remedies.push_back({divide_model(type, start.ranks, "--backend " + name_of(type))});
  }
  add(job.hardware.gpu && job.setup.dtype == at::kFloat, "trainer.precision: auto, in 16 bits", [](Config& own) {
    own.trainer.precision = Precision::Auto;
    if (own.quantization) own.quantization->compute_dtype = Precision::Auto;
  });

  const AdapterConfig& adapter = config.adapter;
  const bool is_new = !adapter.pretrained_adapter_weights;
  add(is_new && !adapter.modules_to_save.empty(), "removing adapter.modules_to_save",
      [](Config& own) { own.adapter.modules_to_save.clear(); });
  add(is_new && adapter.use_dora, "adapter.use_dora: false", [](Config& own) { own.adapter.use_dora = false; });
  add(!job.setup.architecture.comes_quantised() && (!job.setup.quantization || job.setup.quantization->bits > 4),
      "quantization.bits: 4", [](Config& own) {
        own.quantization = {4, QuantType::Nf4, true, Precision::Auto};
      });
  remedies.emplace_back();
  for (int64_t r = adapter.r / 2; is_new && r >= kLowestAdvisedRank; r /= 2)
    remedies.back().push_back(
        {fmt::format("adapter.r: {}", r), [r](Attempt& attempt) { attempt.config.adapter.r = r; }});
  remedies.emplace_back();
  for (int64_t length = (start.longest_row - 1) / kRowUnit * kRowUnit; length > 0; length -= kRowUnit) {
    remedies.back().push_back({fmt::format("preprocessing.global_max_sequence_length: {}", length),
                               [length](Attempt& attempt) { attempt.longest_row = length; }});
  }
  std::erase_if(remedies, std::mem_fn(&Remedy::empty));
  return remedies;
}

Remedy more_gpus(const Job& job, BackendType type, int ranks) {
  const int64_t most =
      job.config.backend.replicas * (type == BackendType::Pipeline ? job.setup.architecture.depth() : kMostAdvisedGpus);
  Remedy remedy;
  for (int count = 2 * ranks; job.hardware.gpu && count <= most; count *= 2)
    remedy.push_back(divide_model(type, count, fmt::format("{} such GPUs, with --backend {}", count, name_of(type))));
  return remedy;
}

class Adviser {
 public:
  Adviser(const Job& job, const PlanRequest& request)
      : job_(job),
        request_(request),
        start_{job.config, static_cast<int>(request.limits.size()), request.workload.longest_row} {}

  std::string advice() const {
    std::vector<Remedy> remedies = remedies_for(job_, start_);
    std::vector<std::string> ways;
    for (const Remedy& remedy : remedies) add_if_enough({remedy}, ways);
    if (ways.empty()) add_if_enough(remedies, ways);
    for (const BackendType type : kDividing) add_if_enough({more_gpus(job_, type, start_.ranks)}, ways);
    if (ways.empty()) ways = ways_with_more_gpus();
    if (ways.empty())
      return "No change of settings makes the run fit. Choose a smaller model, or a device with more memory.";
    const std::string others =
        ways.size() > 1 ? "\n  Each of these would do too: " + join({ways.begin() + 1, ways.end()}, "; ") + "." : "";
    return fmt::format("The smallest change that fits is {}.{}", ways[0], others);
  }

 private:
  // Combinations of more GPUs and other changes, the shortest first.
  std::vector<std::string> ways_with_more_gpus() const {
    std::vector<std::string> ways;
    for (const BackendType type : kDividing) {
      // As for one rank, so that no other remedy sets the backend.
      std::vector<Remedy> remedies = remedies_for(job_, {start_.config, 1, start_.longest_row});
      remedies.insert(remedies.begin(), more_gpus(job_, type, start_.ranks));
      if (!remedies[0].empty()) add_if_enough(remedies, ways);
    }
    std::ranges::stable_sort(ways, {}, [](const std::string& way) { return way.size(); });
    return ways;
  }

  // A strength of 0 leaves a remedy out.
  bool fits_with(const std::vector<Remedy>& remedies, const std::vector<int64_t>& strengths) const try {
    Attempt attempt = start_;
    for (size_t i = 0; i < remedies.size(); ++i)
      if (strengths[i] > 0) remedies[i][strengths[i] - 1].apply(attempt);
    const auto& [config, ranks, longest_row] = attempt;
    const Hardware hardware{job_.hardware.gpu, job_.hardware.compute_capability, ranks};
    check_hardware(config, hardware);
    const ModelSetup setup = setup_for(job_.folder, config, hardware);
    const AdapterLayout adapter =
        config.adapter.pretrained_adapter_weights
            ? job_.adapter.layout
            : new_adapter(config.adapter, setup.architecture, config.trainer.objective().scalar).layout;
    Workload workload = request_.workload;
    workload.longest_row = longest_row;
    workload.repeated_tokens = {};  // which packs the rows at their real lengths
    workload.longest_prefix = std::min(workload.longest_prefix, longest_row);
    if (ranks == start_.ranks) return fits({config, setup, adapter, workload, request_.limits, request_.hosts});
    return fits({config, setup, adapter, workload, std::vector(ranks, std::ranges::min(request_.limits)),
                 equal_hosts(ranks, kGpusOfAMachine, std::ranges::min(request_.hosts, {}, &Host::limit).limit)});
  } catch (const Error&) {
    return false;  // the change does not suit the rest of the config
  }

  // Starts with every remedy at its strongest, and weakens each as far as the run still fits, the most drastic first.
  void add_if_enough(const std::vector<Remedy>& remedies, std::vector<std::string>& ways) const {
    std::vector<int64_t> strengths;
    for (const Remedy& remedy : remedies) strengths.push_back(std::ssize(remedy));
    if (remedies.empty() || !fits_with(remedies, strengths)) return;
    std::vector<std::string> changes;
    for (size_t i = remedies.size(); i-- > 0;) {
      const std::vector<int64_t> weaker = ascending(strengths[i]);
      const auto is_too_weak = [&](int64_t strength) {
        strengths[i] = strength;
        return !fits_with(remedies, strengths);
      };
      const int64_t least = std::ranges::partition_point(weaker, is_too_weak) - weaker.begin();
      strengths[i] = least;
      if (least > 0) changes.insert(changes.begin(), remedies[i][least - 1].description);
    }
    if (!changes.empty()) ways.push_back(join(changes, " together with "));
  }

  const Job& job_;
  const PlanRequest& request_;
  Attempt start_;
};

}  // namespace

std::string advise(const Job& job, const PlanRequest& request) {
  const log::Level usual = log::set_level(log::Level::Error);  // each attempt would repeat the notes on the model
  std::string advice = Adviser(job, request).advice();
  log::set_level(usual);
  return advice;
}

}  // namespace finetune
