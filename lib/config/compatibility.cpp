#include "config/compatibility.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "config/names.h"

namespace finetune {
namespace {

// What the rules ask about. Every question on hardware is answered no while that is unknown.
struct Setup {
  const Config& config;
  const std::optional<Hardware>& hardware;

  bool uses(BackendType type) const { return config.backend.type == type; }
  bool quantized() const { return config.quantization.has_value(); }
  int64_t bits() const { return quantized() ? config.quantization->bits : 0; }
  bool foreign_backend() const {
    return uses(BackendType::Ray) || uses(BackendType::DeepSpeed) || uses(BackendType::Horovod);
  }
  bool on_cpu() const { return hardware && !hardware->gpu; }
  bool gpu_below(int capability) const {
    return hardware && hardware->gpu && hardware->compute_capability < capability;
  }
  bool asks_for(Precision precision) const { return config.trainer.precision == precision; }
  bool stages_differ_from_ranks() const {
    const auto stages = std::ssize(config.backend.device_map);
    return hardware && stages > 0 && stages != hardware->ranks;
  }
};

struct Rule {
  const char* key;
  bool (*broken)(const Setup&);
  const char* message;  // may name {backend}, {capability} and {ranks}
};

// What no rule forbids works: local, fsdp and pipeline each take a 4-bit, an 8-bit or an unquantised base,
// and a CPU emulates every precision.
constexpr std::array kRules = {
    Rule{"backend.type", [](const Setup& s) { return s.foreign_backend() && s.quantized(); },
         "`{backend}` is not supported, and cannot be combined with `quantization`. The `local` backend already uses "
         "every GPU, with quantization too: set backend.type to local, or pass --backend local."},
    Rule{"backend.type", [](const Setup& s) { return s.foreign_backend() && !s.quantized(); },
         "`{backend}` is not supported. The `local` backend already uses every GPU: pass --backend local. To shard the "
         "model over the GPUs, as ZeRO stage 3 does, pass --backend fsdp."},
    Rule{"adapter.loftq_config.loftq_bits",
         [](const Setup& s) {
           const AdapterConfig& adapter = s.config.adapter;
           return adapter.init == LoraInit::LoftQ && s.quantized() && s.bits() != adapter.loftq_bits;
         },
         "must equal quantization.bits, as LoftQ makes up for that quantisation. Change one."},
    Rule{"trainer.precision", [](const Setup& s) { return s.asks_for(Precision::Fp8) && s.config.adapter.use_dora; },
         "fp8 cannot be combined with adapter.use_dora, which measures the weights in 16 bits. Use bfloat16."},
    Rule{"trainer.precision", [](const Setup& s) { return s.asks_for(Precision::Fp8) && s.bits() != 4; },
         "fp8 is expanded from 4-bit weights. Add `quantization: {{bits: 4}}`, or use bfloat16."},
    Rule{"backend.device_map",
         [](const Setup& s) { return s.uses(BackendType::Pipeline) && s.stages_differ_from_ranks(); },
         "needs one range of layers for each rank, and this run has {ranks}. Change the map or --nproc, or use "
         "`balanced`."},
    Rule{"trainer.use_gpu", [](const Setup& s) { return s.on_cpu() && s.config.trainer.use_gpu.value_or(false); },
         "is true, but no GPU can be used here (`finetune doctor` says why). To train on the CPU, pass --device cpu."},
    Rule{"trainer.use_gpu", [](const Setup& s) { return s.gpu_below(75); },
         "the kernels need a GPU of sm_75 (a T4) or later, and this one is sm_{capability}. Choose another with "
         "--gpus, or pass --device cpu."},
    Rule{"trainer.precision", [](const Setup& s) { return s.asks_for(Precision::Fp8) && s.gpu_below(89); },
         "fp8 needs a GPU of sm_89 (an L4 or RTX 4090) or later, and this one is sm_{capability}. Use `auto`."},
    Rule{"trainer.precision", [](const Setup& s) { return s.asks_for(Precision::BFloat16) && s.gpu_below(80); },
         "bfloat16 needs a GPU of sm_80 (an A100) or later, and this one is sm_{capability}. Use float16."},
    Rule{"quantization.bnb_4bit_compute_dtype",
         [](const Setup& s) {
           return s.asks_for(Precision::Auto) && s.quantized() &&
                  s.config.quantization->compute_dtype == Precision::BFloat16 && s.gpu_below(80);
         },
         "bfloat16 needs a GPU of sm_80 (an A100) or later, and this one is sm_{capability}. Use float16, or remove "
         "the key."},
};

}  // namespace

std::vector<Conflict> find_conflicts(const Config& config, const std::optional<Hardware>& hardware) {
  const Hardware known = hardware.value_or(Hardware{});
  std::vector<Conflict> conflicts;
  for (const Rule& rule : kRules) {
    if (!rule.broken({config, hardware})) continue;
    conflicts.push_back(
        {rule.key, fmt::format(fmt::runtime(rule.message), fmt::arg("backend", name_of(config.backend.type)),
                               fmt::arg("capability", known.compute_capability), fmt::arg("ranks", known.ranks))});
  }
  return conflicts;
}

void check_hardware(const Config& config, const Hardware& hardware) {
  std::vector<std::string> lines;
  for (const auto& [key, message] : find_conflicts(config, hardware)) {
    lines.push_back(fmt::format("{}: {}", key, message));
  }
  if (!lines.empty()) throw ConfigError("the config does not suit this machine:\n  {}", join(lines, "\n  "));
}

Precision resolve_precision(const Config& config, const Hardware& hardware) {
  if (config.trainer.precision != Precision::Auto) return config.trainer.precision;
  if (!hardware.gpu) return Precision::Float32;
  if (config.quantization && config.quantization->compute_dtype != Precision::Auto) {
    return config.quantization->compute_dtype;
  }
  return hardware.compute_capability >= 80 ? Precision::BFloat16 : Precision::Float16;
}

std::optional<int64_t> resolve_memory_limit(const TrainerConfig& trainer, int64_t device_bytes) {
  if (!trainer.memory_fraction) return trainer.memory_limit;
  const auto share = static_cast<int64_t>(*trainer.memory_fraction * static_cast<double>(device_bytes));
  return std::min(share, trainer.memory_limit.value_or(share));
}

}  // namespace finetune
