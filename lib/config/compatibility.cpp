#include "config/compatibility.h"

#include <tuple>

#include "base/error.h"
#include "base/strings.h"
#include "config/kinds.h"

namespace finetune {
namespace {

// The name, the compute capability and the memory in MiB.
constexpr auto kKnownCards = std::to_array<std::tuple<const char*, int, int64_t>>({
    {"T4", 75, 15360},        {"L4", 89, 23034},       {"A10", 86, 23028},       {"A10G", 86, 23028},
    {"A40", 86, 46068},       {"L40", 89, 46068},      {"L40S", 89, 46068},      {"A100-40GB", 80, 40960},
    {"A100-80GB", 80, 81920}, {"H100", 90, 81559},     {"H200", 90, 143771},     {"B200", 100, 183359},
    {"RTX-A6000", 86, 49140}, {"RTX-3060", 86, 12288}, {"RTX-3090", 86, 24576},  {"RTX-4070", 89, 12282},
    {"RTX-4080", 89, 16376},  {"RTX-4090", 89, 24564}, {"RTX-5080", 120, 16303}, {"RTX-5090", 120, 32607},
});

// A card's name without the vendor's words and the separators, which people may add or leave out.
std::string card_key(const std::string& name) {
  std::string key = ascii_lower(name);
  std::erase_if(key, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  for (const std::string_view word : {"nvidia", "geforce", "tesla", "rtx"})
    if (key.starts_with(word)) key.erase(0, word.size());
  return key;
}

}  // namespace

// Whatever no rule forbids works: every backend takes a 4-bit, an 8-bit or an unquantised base, and a CPU emulates
// every precision.
Conflicts find_conflicts(const Config& config, const std::optional<Hardware>& hardware) {
  Conflicts conflicts;
  const auto refuse = [&](bool broken, const char* key, const std::string& message) {
    if (broken) conflicts.emplace_back(key, message);
  };
  const BackendTraits& backend = traits_of(config.backend.type);
  const std::optional<QuantizationConfig>& quantization = config.quantization;
  const int64_t bits = quantization ? quantization->bits : 0;
  const Precision precision = config.trainer.precision;
  refuse(!backend.supported && quantization, "backend.type",
         fmt::format("`{}` is not supported, and cannot be combined with `quantization`. The `local` backend already "
                     "uses every GPU, with quantization too: set backend.type to local, or pass --backend local.",
                     backend.name));
  refuse(!backend.supported && !quantization, "backend.type",
         fmt::format("`{}` is not supported. The `local` backend already uses every GPU: pass --backend local. To "
                     "shard the model over the GPUs, as ZeRO stage 3 does, pass --backend fsdp.",
                     backend.name));
  const int64_t replicas = config.backend.replicas;
  refuse(backend.supported && !config.backend.divides_model() && replicas > 1, "backend.replicas",
         "needs backend.type fsdp or pipeline: under `local`, every rank is a replica already. Choose one of those "
         "backends, or set backend.replicas: 1.");
  refuse(config.adapter.init == LoraInit::LoftQ && quantization && bits != config.adapter.loftq_bits,
         "adapter.loftq_config.loftq_bits",
         "must equal quantization.bits, as LoftQ compensates for that quantisation. Make the two equal.");
  refuse(precision == Precision::Fp8 && config.adapter.use_dora, "trainer.precision",
         "fp8 cannot be combined with adapter.use_dora, which takes the weights' norms in 16 bits. Use bfloat16.");
  refuse(precision == Precision::Fp8 && bits != 4, "trainer.precision",
         "fp8 is dequantised from 4-bit weights. Add `quantization: {bits: 4}`, or use bfloat16.");
  if (!hardware) return conflicts;

  const int ranks = hardware->ranks;
  refuse(
      ranks % replicas != 0, "backend.replicas",
      fmt::format("{} replicas cannot have equal shares of this run's {} rank{}. Change the key, --nproc or --nnodes.",
                  replicas, ranks, ranks == 1 ? "" : "s"));
  const auto stages = std::ssize(config.backend.device_map);
  refuse(config.backend.pipelined() && stages > 0 && ranks % replicas == 0 && stages != ranks / replicas,
         "backend.device_map",
         fmt::format("needs one range of layers for each rank, and {} has {}. Change the map or --nproc, or use "
                     "`balanced`.",
                     replicas > 1 ? "each replica" : "this run", ranks / replicas));
  refuse(!hardware->gpu && config.trainer.use_gpu.value_or(false), "trainer.use_gpu",
         "is true, but no GPU can be used here (`finetune doctor` says why). To train on the CPU, pass --device cpu.");
  const auto need_gpu = [&](bool applies, int capability, const char* key, const char* need, const char* fix) {
    refuse(applies && hardware->gpu && hardware->compute_capability < capability, key,
           fmt::format("{} or later, and this GPU is sm_{}. {}.", need, hardware->compute_capability, fix));
  };
  constexpr const char* kBFloat16 = "bfloat16 needs a GPU of sm_80 (an A100)";
  need_gpu(true, 75, "trainer.use_gpu", "the kernels need a GPU of sm_75 (a T4)",
           "Choose another GPU with --gpus, or pass --device cpu");
  need_gpu(precision == Precision::Fp8, 89, "trainer.precision", "fp8 needs a GPU of sm_89 (an L4 or RTX 4090)",
           "Use `auto`");
  need_gpu(precision == Precision::BFloat16, 80, "trainer.precision", kBFloat16, "Use float16");
  need_gpu(precision == Precision::Auto && quantization && quantization->compute_dtype == Precision::BFloat16, 80,
           "quantization.bnb_4bit_compute_dtype", kBFloat16, "Use float16, or remove the key");
  return conflicts;
}

void check_hardware(const Config& config, const Hardware& hardware) {
  std::string lines;
  for (const auto& [key, message] : find_conflicts(config, hardware)) lines += fmt::format("\n  {}: {}", key, message);
  if (!lines.empty()) throw ConfigError("the config does not suit this machine:{}", lines);
}

// PEFT adds such an adapter into its parameter, and so never sees the adapter's input or the base by itself.
Conflicts conflicts_with_parameters(const AdapterConfig& adapter) {
  Conflicts conflicts;
  if (adapter.target_parameters.empty()) return conflicts;
  if (adapter.dropout > 0) conflicts.emplace_back("adapter.dropout", "Set adapter.dropout: 0");
  if (adapter.use_dora) conflicts.emplace_back("adapter.use_dora", "Set adapter.use_dora: false");
  if (adapter.init == LoraInit::Pissa || adapter.init == LoraInit::LoftQ)
    conflicts.emplace_back("adapter.init_lora_weights", "Remove adapter.init_lora_weights");
  return conflicts;
}

Precision resolve_precision(const Config& config, const Hardware& hardware) {
  if (config.trainer.precision != Precision::Auto) return config.trainer.precision;
  if (!hardware.gpu) return Precision::Float32;
  if (config.quantization && config.quantization->compute_dtype != Precision::Auto)
    return config.quantization->compute_dtype;
  return hardware.compute_capability >= 80 ? Precision::BFloat16 : Precision::Float16;
}

std::optional<int64_t> resolve_memory_limit(const TrainerConfig& trainer, int64_t device_bytes) {
  if (!trainer.memory_fraction) return trainer.memory_limit;
  const auto share = static_cast<int64_t>(*trainer.memory_fraction * static_cast<double>(device_bytes));
  return std::min(share, trainer.memory_limit.value_or(share));
}

// The driver's name has more words, as in "NVIDIA A100-SXM4-80GB" or "NVIDIA H100 80GB HBM3".
bool Card::is_called(std::string reported) const {
  std::ranges::replace(reported, '-', ' ');
  const std::vector<std::string> words = split(reported, ' ');
  return std::ranges::all_of(split(name, '-'),
                             [&](const std::string& word) { return std::ranges::count(words, word) > 0; });
}

Card find_card(const std::string& name) {
  std::vector<std::string> names;
  for (const auto& [known, capability, mebibytes] : kKnownCards) {
    if (card_key(known) == card_key(name)) return {known, capability, mebibytes << 20};
    names.emplace_back(known);
  }
  // Read in decimal units, the size on a card's box is a little less than any such card has.
  constexpr int kRecentCapability = 89;
  const std::string size = card_key(name) + (card_key(name).ends_with('g') ? "b" : "");
  if (const auto bytes = kinds::byte_size().read(Node::scalar(size)); bytes && size.ends_with('b'))
    return {fmt::format("a card of {}", name), kRecentCapability, *bytes};
  throw ConfigError("`{}` is not a known card. Give a size such as 24GB, or choose from {}.", name, join(names));
}

}  // namespace finetune
