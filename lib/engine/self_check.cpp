#include "engine/self_check.h"

#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "config/config.h"
#include "engine/layer_check.h"
#include "engine/setup.h"
#include "ops/checks.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "telemetry/nvml.h"

namespace finetune {
namespace ops::cublaslt {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Configuration, family, settings)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Algorithm, configuration, data, fast_accumulation)

}  // namespace ops::cublaslt

namespace {

using ops::AttentionMethod;
using ops::AttentionSetup;
using ops::describe_failures;

constexpr int kRecordVersion = 1;
constexpr double kClearlyFaster = 0.9;  // else the usual order of attention methods stands

// What self-checks have found on this rank's GPU, with this driver and this build. The record is one file in the cache.
// A file that is deleted or damaged only costs another check.
class CardRecord {
 public:
  explicit CardRecord(const Placement& place) : content_({{"identity", identify(place)}}) {
    path_ = cache_directory() / "self-check" / (sha256(content_.dump()).substr(0, 32) + ".json");
    try {
      const Json stored = read_json(path_);
      if (stored.at("identity") != content_["identity"] ||
          stored.at("checksum") != sha256(stored.at("findings").dump()))
        return;
      ops::MatmulAlgorithms& algorithms = ops::MatmulAlgorithms::of_process();
      algorithms.passed.merge(stored["findings"].at("passed_algorithms").get<std::set<ops::cublaslt::Configuration>>());
      for (const Json& configuration : stored["findings"].at("banned_algorithms"))
        algorithms.ban(configuration.get<ops::cublaslt::Configuration>());
      content_ = stored;
    } catch (const InputError&) {       // NOLINT(bugprone-empty-catch)
    } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // What was found for a subject, such as a shape of attention; or null.
  Json find(const Json& subject) const {
    return content_.value("findings", Json::object()).value(subject.dump(), Json());
  }

  // Also stores which configurations of matmul algorithms have passed by now, and which are banned.
  void store(const Json& subject, const Json& finding) try {
    Json& findings = content_["findings"];
    findings[subject.dump()] = finding;
    findings["banned_algorithms"] = ops::MatmulAlgorithms::of_process().banned;
    findings["passed_algorithms"] = ops::MatmulAlgorithms::of_process().passed;
    content_["checksum"] = sha256(findings.dump());
    make_directories(path_.parent_path());
    write_file(path_, content_.dump());
  } catch (const MachineError& error) {
    log::note("The self-check will run again next time; FINETUNE_CACHE can name another folder. {}", error.what());
  }

 private:
  static Json identify(const Placement& place) {
    static const std::string build = sha256(MappedFile("/proc/self/exe").bytes());
    return {{"format_version", kRecordVersion},          {"card", place.machine.gpu(place.world).name},
            {"uuid", gpu_uuid(place.device.index())},    {"driver", driver_version()},
            {"libraries", ops::describe_gpu_software()}, {"build", build}};
  }

  fs::path path_;
  Json content_;
};

// The algorithm that this process has chosen for each kind of matmul.
Json algorithms_to_json() {
  Json all = Json::array();
  for (const auto& [kind, algorithms] : ops::MatmulAlgorithms::of_process().by_kind) {
    if (!algorithms.empty()) all.push_back({kind, algorithms.front()});
  }
  return all;
}

// Another model's check may have banned some algorithms since.
void restore_algorithms(const Json& all) {
  ops::MatmulAlgorithms& algorithms = ops::MatmulAlgorithms::of_process();
  for (const Json& entry : all) {
    const auto chosen = entry[1].get<ops::cublaslt::Algorithm>();
    if (algorithms.trusts(chosen)) algorithms.by_kind[entry[0].get<ops::MatmulAlgorithms::Kind>()] = {chosen};
  }
}

// Only if every rank says so, since they check together.
bool is_skipped(const Placement& place) {
  return !place.group->any(environment("FINETUNE_SKIP_SELF_CHECK").value_or("0") == "0");
}

[[noreturn]] void refuse(const Placement& place, const std::vector<std::string>& failures) {
  throw MachineError(
      "the self-check failed on GPU {} ({}), so its results would be wrong:\n  {}\n"
      "Try another driver, or set trainer.kernels: plain, which is slow. Please report this, with the output of "
      "`finetune doctor`.",
      place.device.index(), place.machine.gpu(place.world).name, join(failures, "\n  "));
}

void warn_of(const std::vector<std::string>& failures) {
  for (const std::string& failure : failures) log::warning("self-check: {}. It is not used on this GPU.", failure);
}

// The default method, then the methods that can stand in for it, and last cuDNN if the setup allows cuDNN.
std::vector<AttentionSetup> candidates_for(const AttentionSetup& usual) {
  std::vector<AttentionSetup> candidates;
  for (const AttentionMethod method : {AttentionMethod::Flash, AttentionMethod::Efficient, AttentionMethod::Plain}) {
    if (candidates.empty() && method != usual.method) continue;
    AttentionSetup& candidate = candidates.emplace_back(usual);
    candidate.method = method;
    candidate.cudnn = false;
  }
  if (usual.cudnn) candidates.push_back(usual);
  return candidates;
}

// For each candidate, its microseconds on ragged and on equal rows; or its failures.
Json try_attention(const Placement& place, const ModelSetup& setup, const AttentionSetup& usual,
                   const ops::AttentionStyle& style) {
  ops::AttentionCheck check(setup.dtype, style, place.device);
  const std::vector<AttentionSetup> candidates = candidates_for(usual);
  Json findings = Json::array();
  for (const AttentionSetup& candidate : candidates) {
    ops::release_gpu_memory();
    // These methods round the attention weights to the stored type too.
    const auto compare = [&] {
      return describe_failures(check.compare(candidate, 2 * ops::tolerance_in_a_run(setup.dtype)));
    };
    if (candidate.method == AttentionMethod::Plain) {  // first, rule out faulty algorithms for its matmuls
      const ops::MatmulTuner tuner(0);
      compare();
      warn_of(describe_failures(tuner.failures()));
    }
    Json& finding = findings.emplace_back(Json{{"failures", compare()}});
    if (!finding["failures"].empty()) continue;
    const auto time = [&](const char* rows, bool needed, bool equal) {
      if (const std::optional<double> seconds = needed ? check.seconds(candidate, equal) : 0) {
        finding[rows] = std::llround(1e6 * *seconds);
      } else {
        finding["failures"].push_back(ops::describe(candidate) + " takes more memory than is planned for it");
      }
    };
    time("ragged_us", candidates.size() > 1 && !candidate.cudnn, false);
    time("equal_us", usual.cudnn, true);
  }
  ops::release_gpu_memory();
  return findings;
}

// A model's shapes of heads may each have their own method.
std::string describe_attention(const ModelSetup& setup) {
  std::vector<std::string> methods;
  for (const AttentionSetup& each : setup.attention)
    methods.push_back(
        fmt::format("{} attention{}", name_of(each.method), each.cudnn ? ", and cuDNN for equal or long rows" : ""));
  return methods.empty() ? "no attention" : join(methods, "; ");
}

// All that decides which kernels and matmuls a layer runs.
Json describe_layer(const ModelSetup& setup, const AdapterLayout& adapter, const LayerCheck& check) {
  const Architecture& model = setup.architecture;
  std::set<std::vector<int64_t>> adapter_shapes;
  for (const AdapterTensor& tensor : adapter.tensors()) adapter_shapes.insert(tensor.shape);
  std::set<std::vector<int64_t>> projections;
  for (const Projection& projection : model.projections()) projections.insert({projection.in, projection.out});
  return {{"layer", {model.family, model.hidden, model.heads, model.kv_heads, model.head_size, model.intermediate}},
          {"experts", {model.experts().count, model.experts().chosen, model.experts().width, setup.balances_experts()}},
          {"head", setup.has_head() ? model.vocabulary : 0},
          {"base", {setup.describe_base(), setup.quantization && setup.quantization->double_quant}},
          {"precision", {c10::toString(setup.dtype), setup.fp8}},
          {"adapter", {adapter_shapes, adapter.tensors().size(), adapter.style().dropout > 0, adapter.style().dora}},
          {"attention", describe_attention(setup)},
          {"projections", projections},
          {"dequantised", setup.dequantised_layers == setup.layers.size()},
          {"use", {setup.trains, check.generates, check.times, setup.fetches_layers()}}};
}

Json choices_to_json(Model& model) {
  const ops::fused::Choices& fusions = ops::fused::Choices::of_process();
  return {{"algorithms", algorithms_to_json()},
          {"fusions", fusions.faster},
          {"banned_fusions", fusions.banned},
          {"most_rows_from_codes", model.decoding().most_rows_from_codes},
          {"decodes_by_graph", model.decoding().by_graph}};
}

void restore_choices(const Json& choices, Model& model) {
  restore_algorithms(choices["algorithms"]);
  ops::fused::Choices& fusions = ops::fused::Choices::of_process();
  for (const auto& [kind, faster] : choices["fusions"].items()) fusions.faster[kind] = faster;
  fusions.banned.merge(choices["banned_fusions"].get<std::set<std::string>>());
  model.decoding() = {choices["most_rows_from_codes"], choices["decodes_by_graph"]};
}

std::string describe_choices(Model& model, const LayerCheck& check) {
  const ModelSetup& setup = model.setup();
  std::string text = describe_attention(setup);
  if (const auto& faster = ops::fused::Choices::of_process().faster; !faster.empty()) {
    const auto count = std::ranges::count_if(faster, [](const auto& kind) { return kind.second; });
    text += fmt::format("; {} of {} fusions are faster", count, faster.size());
  }
  if (check.generates && setup.format().direct == DirectMatmul::FewTokens)
    text += fmt::format("; up to {} rows decode from the codes", model.decoding().most_rows_from_codes);
  return text;
}

void choose_method(const Placement& place, const TrainerConfig& trainer, const ModelSetup& setup,
                   AttentionSetup& attention) {
  const AttentionSetup usual = attention;
  const ops::AttentionStyle style = hardest_attention(setup.architecture);
  const Json subject = {{"attention", {usual.heads, usual.kv_heads, usual.head_size, style.window > 0, style.soft_cap}},
                        {"precision", c10::toString(setup.dtype)},
                        {"methods", {name_of(usual.method), usual.cudnn, usual.deterministic}}};
  CardRecord record(place);
  Json findings = record.find(subject);
  const bool is_new = findings.is_null();
  if (is_new) {
    log::info("self-check: trying the attention methods, once for this GPU and model");
    findings = try_attention(place, setup, usual, style);
  }

  // All ranks need one plan, and so one method. The slowest rank's time counts, and a failure on any rank.
  const auto time_of = [&](size_t candidate, const char* rows) {
    return static_cast<double>(std::ranges::max(place.group->gather(findings[candidate].value(rows, INT64_MAX))));
  };
  const std::vector<AttentionSetup> candidates = candidates_for(usual);
  const bool fixed = trainer.deterministic || trainer.portable_attention;
  constexpr auto kFailed = static_cast<double>(INT64_MAX);
  std::optional<size_t> best;
  double best_time = kFailed;
  std::vector<std::string> failures;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (!findings[i]["failures"].empty()) failures.push_back(findings[i]["failures"][0]);
    const double time = candidates[i].cudnn ? kFailed : time_of(i, "ragged_us");
    if (time == kFailed || (best && (fixed || time >= kClearlyFaster * best_time))) continue;
    best = i;
    best_time = time;
  }
  if (!best) refuse(place, failures.empty() ? std::vector<std::string>{"attention, on another rank's GPU"} : failures);
  warn_of(failures);
  attention.method = candidates[*best].method;
  attention.cudnn =
      usual.cudnn && kClearlyFaster * time_of(candidates.size() - 1, "equal_us") < time_of(*best, "equal_us");
  if (is_new) record.store(subject, findings);
}

}  // namespace

void choose_attention(const Placement& place, const TrainerConfig& trainer, ModelSetup& setup) {
  if (!place.device.is_cuda()) return;
  ops::MatmulAlgorithms::of_process() = {};
  ops::fused::Choices::of_process() = {};
  if (trainer.plain_kernels) {
    return log::note(
        "trainer.kernels is plain: the GPU runs LibTorch's own ops in float32, which is many times slower.");
  }
  if (is_skipped(place)) {
    return log::note(
        "FINETUNE_SKIP_SELF_CHECK is set, so the kernels are neither checked on this GPU nor tuned for it.");
  }
  for (AttentionSetup& attention : setup.attention) choose_method(place, trainer, setup, attention);
}

void check_layer(const Placement& place, const TrainerConfig& trainer, Model& model, const AdapterLayout& adapter,
                 bool generates) {
  if (!place.device.is_cuda() || trainer.plain_kernels || is_skipped(place)) return;
  const LayerCheck check{.times = !trainer.deterministic, .generates = generates};
  if (!check.times) {  // a reward model's check may have timed the same shapes
    ops::MatmulAlgorithms::of_process().by_kind.clear();
    ops::fused::Choices::of_process().faster.clear();
  }
  const Json subject = describe_layer(model.setup(), adapter, check);
  const auto tokens = std::bit_ceil(static_cast<uint64_t>(model.setup().micro_batch_tokens));
  CardRecord record(place);
  const Json known = record.find(subject);
  const bool covered = !known.is_null() && known["tokens"].get<uint64_t>() >= tokens;
  // Shards are gathered by all ranks, so none may skip what another runs.
  if (!place.group->any(!covered)) return restore_choices(known["choices"], model);

  const Stopwatch clock;
  const LayerVerdict verdict = try_layer(model, check);
  warn_of(verdict.dropped);
  if (!verdict.faults.empty()) refuse(place, verdict.faults);
  if (!verdict.conclusive) {
    return log::warning(
        "the self-check cannot judge this GPU, since the model gives NaN even with the reference implementations.");
  }
  if (!covered) record.store(subject, {{"tokens", tokens}, {"choices", choices_to_json(model)}});
  log::info("self-check: the kernels agree with their reference implementations ({:.1f} s); {}", clock.seconds(),
            describe_choices(model, check));
}

}  // namespace finetune
