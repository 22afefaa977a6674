#include "engine/setup.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "config/config.h"
#include "ops/recurrence.h"

namespace finetune {

namespace {

ops::AttentionMethod attention_method(const ModelSetup& setup, int64_t head_size, const Hardware& hardware,
                                      bool portable) {
  using ops::AttentionMethod;
  if (setup.plain_kernels) return AttentionMethod::Plain;
  if (!hardware.gpu) return portable ? AttentionMethod::Plain : AttentionMethod::Cpu;
  if (hardest_attention(setup.architecture).soft_cap > 0 || head_size % 8 != 0) return AttentionMethod::Plain;
  const bool flash = !portable && hardware.compute_capability >= 80 && setup.dtype != at::kFloat && head_size <= 256;
  return flash ? AttentionMethod::Flash : AttentionMethod::Efficient;
}

Precision choose_precision(const Architecture& model, const Config& config, const Hardware& hardware) {
  const Precision precision = resolve_precision(config, hardware);
  if (precision != Precision::Float16 || !model.overflows_float16) return precision;
  if (config.trainer.precision != Precision::Auto ||
      (config.quantization && config.quantization->compute_dtype != Precision::Auto)) {
    log::warning(
        "this model overflows float16, which the config asks for. Set trainer.precision to float32, or to bfloat16 on "
        "sm_80 and later.");
    return precision;
  }
  log::note("this model overflows float16 and the GPU has no bfloat16, so the run uses float32, which is slower.");
  return Precision::Float32;
}

void check_fp8(const ModelSetup& setup) {
  if (setup.architecture.experts().count > 0)
    log::note("fp8 applies outside the experts. The experts' own matmuls and the routers' stay in bfloat16.");
  if (!setup.plain_modules.empty() || (setup.quantization && !setup.format().to_fp8)) {
    throw ConfigError(
        "trainer.precision: fp8 is dequantised from 4-bit weights, and the model's files hold others. Use bfloat16.");
  }
  for (const Projection& shape : setup.architecture.projections()) {
    for (const Module& module : shape.modules) {
      if (shape.role != ModuleRole::Linear || (shape.in % 16 == 0 && module.out % 16 == 0)) continue;
      throw ConfigError("trainer.precision: fp8 needs sizes that are multiples of 16, and {} is {} x {}. Use bfloat16.",
                        module.name, module.out, shape.in);
    }
  }
}

// Transformers saves the decoder of a multimodal model under its old prefix, even as a model of its own.
void find_decoder_in(const WeightFiles& files, Naming& naming) {
  if (naming.weight_prefix == kPlainPrefix && files.has(std::string(kNestedPrefix) + "embed_tokens.weight"))
    naming.weight_prefix = kNestedPrefix;
}

LoraInit initialisation_of(const Config& config) {
  return config.adapter.pretrained_adapter_weights ? LoraInit::Default : config.adapter.init;
}

void take_packed_base(const fs::path& folder, Architecture& model) {
  const StoredPacking& packing = model.stored_packing.value();
  if (packing.rounds_activations)
    log::note("{}: the weights are held in {}, but activations are not rounded as a server would.", folder.string(),
              packing.name);
  if (!WeightFiles::exist(folder)) {  // only a plan is asked for
    if (packing.modules.empty())
      log::note("the weights are not here, so the plan goes by config.json. A module left in 16 bits would take more.");
    return list_packed_modules(nullptr, model);
  }
  const WeightFiles files(folder);
  find_decoder_in(files, model.naming);
  list_packed_modules(&files, model);
}

// Files that are already quantised are taken as they are.
void choose_quantization(const fs::path& folder, const Config& config, ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  setup.quantization = config.quantization;
  if (!config.quantization && initialisation_of(config) == LoraInit::LoftQ) {
    setup.quantization = {config.adapter.loftq_bits, QuantType::Nf4, /*double_quant=*/false, Precision::Auto};
  }
  check_against_base(config, model);
  if (model.stored_packing) return take_packed_base(folder, setup.architecture);
  if (!model.stored_quantization) return;

  setup.quantization = model.stored_quantization;
  const std::string stored = describe_quantization(setup.quantization);
  if (describe_quantization(config.quantization) != stored) {
    log::note("the model's files are already quantised, so its base is held in {}, whatever `quantization` says.",
              stored);
  }
  if (!WeightFiles::exist(folder)) return;  // only a plan is asked for
  const WeightFiles files(folder);
  find_decoder_in(files, setup.architecture.naming);
  bool first_is_quantised = false;  // of the projection's modules
  for (const ModulePlace& place : model.places()) {
    const std::string module = model.weight_path(place);
    const bool quantised = is_quantised(files, module);
    if (!quantised && place.is_quantisable()) setup.plain_modules.insert(module);
    if (place.index == 0) first_is_quantised = quantised;
    if (place.expert < 0 || quantised == first_is_quantised) continue;
    throw InputError(
        "{}: only some of a layer's experts are quantised, as {} shows. Name the original 16-bit model as base_model, "
        "with a `quantization` section.",
        folder.string(), module);
  }
}

}  // namespace

void check_against_base(const Config& config, const Architecture& model) {
  const LoraInit init = initialisation_of(config);
  if (model.comes_quantised() && (init == LoraInit::Pissa || init == LoraInit::LoftQ)) {
    throw ConfigError(
        "adapter.init_lora_weights: this initialisation needs the original weights, and those in {} are already "
        "quantised. Name the 16-bit model as base_model.",
        config.base_model);
  }
  if (model.stored_packing && config.quantization) {
    throw ConfigError(
        "quantization: {} is already quantised, in {}, and is trained as it is. Quantising again would add a second "
        "rounding. Remove the `quantization` section, or pass --set quantization=null.",
        config.base_model, model.stored_packing->name);
  }
}

ops::AttentionStyle hardest_attention(const Architecture& model) {
  ops::AttentionStyle style;
  for (const AttentionSpec& spec : model.blocks_of<AttentionSpec>())
    style = {spec.scale, std::max(style.window, spec.window), std::max(style.soft_cap, spec.cap)};
  return style;
}

// Where a row's length changes its noise or its rotation, equal tokens give unequal results.
SharingLimit sharing_limit(const Config& config, const ModelSetup& setup) {
  if (!config.trainer.share_prefix) return {0, "trainer.share_prefix is false"};
  if (setup.noise_alpha > 0) return {0, "NEFTune's noise depends on each row's length"};
  int64_t usual = INT64_MAX;
  for (const Rope& rope : setup.architecture.ropes) usual = std::min(usual, rope.usual_length);
  return {usual, fmt::format("RoPE depends on the length of rows of over {} tokens", usual)};
}

Packer packer_for(const Examples& examples, const Config& config, const ModelSetup& setup) {
  return {examples,
          {sharing_limit(config, setup).longest_row, setup.noise_alpha > 0,
           setup.architecture.is_recurrent() ? ops::kShortestRecurrentPrefix : 1},
          row_cost(setup),
          config.trainer.objective().reward_model() ? Readout::LastToken : Readout::Labels};
}

void keep_narrow_embeddings(ModelSetup& setup, const WeightFiles& files, const AdapterLayout& adapter) {
  const Architecture& model = setup.architecture;
  if (setup.target != at::kCPU || setup.dtype != at::kFloat || setup.plain_kernels) return;
  if (adapter.style().changes_embeddings()) return;
  const auto stored = [&](const std::string& module) {
    const bool plain = files.has(module + ".weight") && !find_packed(files, model, module);
    return plain ? files.tensor(module + ".weight").scalar_type() : at::kFloat;
  };
  const at::ScalarType dtype = stored(model.embedding_path());
  if ((dtype == at::kBFloat16 || dtype == at::kHalf) && (model.tied_head || stored(model.head_path()) == dtype)) {
    setup.embedding_dtype = dtype;
  }
}

bool follow_files(ModelSetup& setup, const WeightFiles& files) {
  const Architecture& model = setup.architecture;
  const std::string expected_prefix = model.naming.weight_prefix;
  find_decoder_in(files, setup.architecture.naming);
  if (model.layer_input_size > 0) setup.layer_input_table = read_layer_inputs(files, model);
  if (!files.unties_head(model)) return model.layer_input_size > 0 || model.naming.weight_prefix != expected_prefix;
  log::note("{}: config.json ties lm_head to the embedding, but the two differ, so both are used, as in Transformers.",
            files.folder().string());
  setup.architecture.tied_head = false;
  return true;
}

ModelSetup setup_for(const fs::path& folder, const Config& config, const Hardware& hardware) {
  const Architecture model = read_architecture(folder, config.model_parameters);
  const Precision precision = choose_precision(model, config, hardware);
  ModelSetup setup{.architecture = model,
                   .dtype = precision == Precision::Float32 ? at::kFloat : at::kBFloat16,
                   .fp8 = precision == Precision::Fp8,
                   .noise_alpha = config.model_parameters.neftune_noise_alpha,
                   .router_aux_loss_coef = config.trainer.router_aux_loss_coef,
                   .target = hardware.gpu ? at::kCUDA : at::kCPU,
                   .plain_kernels = config.trainer.plain_kernels,
                   .layers = {0, model.depth()}};
  if (precision == Precision::Float16) setup.dtype = at::kHalf;
  if (setup.router_aux_loss_coef > 0 && model.experts().count == 0)
    throw ConfigError("trainer.router_aux_loss_coef: a {} model has no router. Remove the key.", model.family);
  choose_quantization(folder, config, setup);
  if (setup.fp8) check_fp8(setup);
  for (const AttentionSpec& spec : model.blocks_of<AttentionSpec>()) {
    if (setup.attention_of(spec) < setup.attention.size()) continue;
    const ops::AttentionMethod method =
        attention_method(setup, spec.head_size, hardware, config.trainer.portable_attention);
    const bool cudnn = method == ops::AttentionMethod::Flash && hardware.compute_capability >= 90 &&
                       spec.head_size <= 128 && !config.trainer.deterministic;
    setup.attention.push_back({model.heads, spec.kv_heads, spec.head_size, method, cudnn, setup.target,
                               static_cast<int64_t>(c10::elementSize(setup.dtype)),
                               hardware.gpu && config.trainer.deterministic});
  }
  return setup;
}

BaseBytes BaseCache::take(const WeightFiles& files, const ModelSetup& setup, const AdapterLayout& adapter,
                          bool changed) {
  std::string key;
  if (!changed && !adapter.style().changes_embeddings()) {
    const QuantizationConfig form = setup.quantization.value_or(QuantizationConfig{});
    key = fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {}", files.folder().string(), files.fingerprint(),
                      setup.architecture.vocabulary, c10::toString(setup.dtype), setup.embedding_dtype.has_value(),
                      form.bits, name_of(form.quant_type), form.double_quant, setup.layers.first, setup.layers.end,
                      setup.shard, setup.shards, setup.streamed_layers);
  }
  if (key != key_) bytes_ = {};
  key_ = key;
  return bytes_;
}

}  // namespace finetune
