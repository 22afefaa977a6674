#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "arch/architecture.h"
#include "config/config.h"
#include "ops/attention.h"
#include "weights/formats.h"
#include "weights/layer_inputs.h"

namespace finetune {

using at::Tensor;
class PictureFeatures;

// How one rank holds and runs the model. Only the first group of fields changes results beyond rounding.
struct ModelSetup {
  Architecture architecture;
  std::optional<QuantizationConfig> quantization;
  std::set<std::string> plain_modules;  // by weight_path: those that a quantised checkpoint left unquantised
  at::ScalarType dtype = at::kFloat;
  bool fp8 = false;        // the base's matmuls run in FP8 during training
  double noise_alpha = 0;  // NEFTune's
  double router_aux_loss_coef = 0;

  at::DeviceType target = at::kCPU;               // the real device, even during a dry run on the meta device
  bool plain_kernels = false;                     // ops run their reference implementations
  bool trains = true;                             // false: there is no backward pass
  std::optional<at::ScalarType> embedding_dtype;  // of the embedding and the head, where a narrower one is exact
  std::vector<ops::AttentionSetup> attention;     // for each shape of heads
  RowReader layer_input_table;                    // on the host, mapped from its file; empty until the files are known
  bool sees_pictures = false;                     // rows may have pictures
  std::shared_ptr<PictureFeatures> picture_features;  // null until the files are known
  LayerRange layers;
  int shard = 0;  // which part of each frozen layer this rank holds
  int shards = 1;
  std::vector<Recompute> recompute;  // each layer's mode of gradient checkpointing; never Auto
  int64_t dequantised_layers = 0;    // this many of the rank's first layers stay dequantised
  int64_t streamed_layers = 0;       // this many lie in host memory
  int64_t micro_batch_tokens = 0;    // the most in one micro-batch
  int64_t chunk_tokens = 0;          // the per-token work after attention runs on this many at a time

  std::optional<QuantizationConfig> quantization_of(const ModulePlace& place) const {
    const bool plain = !plain_modules.empty() && plain_modules.contains(architecture.weight_path(place));
    return plain || !place.is_quantisable() ? std::nullopt : quantization;
  }
  MatrixSpec matrix_of(const ModulePlace& place) const {
    return {quantization_of(place), dtype, place.out, place.in, architecture.packing_of(place)};
  }
  // How the base is held, for messages and records.
  std::string describe_base() const {
    return architecture.stored_packing ? architecture.stored_packing->name : describe_quantization(quantization);
  }
  size_t attention_of(const AttentionSpec& spec) const {
    const auto serves = [&](const ops::AttentionSetup& each) {
      return each.kv_heads == spec.kv_heads && each.head_size == spec.head_size;
    };
    return std::ranges::find_if(attention, serves) - attention.begin();
  }
  const WeightFormat& format() const { return format_of(quantization, architecture.stored_packing.has_value()); }
  Precision precision() const {
    if (dtype == at::kBFloat16) return fp8 ? Precision::Fp8 : Precision::BFloat16;
    return dtype == at::kHalf ? Precision::Float16 : Precision::Float32;
  }
  // The columns that a tower adds after the first layers, side by side.
  int64_t deep_width() const {
    return sees_pictures ? architecture.vision.value().deep_layers * architecture.hidden : 0;
  }
  bool sees_both_ways(const AttentionSpec& spec) const {
    return sees_pictures && architecture.vision.value().sees_both_ways(spec.window);
  }
  bool balances_experts() const { return trains && router_aux_loss_coef > 0; }
  bool embeds() const { return layers.first == 0; }
  bool has_head() const { return layers.end == architecture.depth(); }
  // Whether the layer's backward pass runs its matmuls again.
  bool replays(int64_t layer) const { return recompute[layer] == Recompute::Full || offloads(layer); }
  bool offloads(int64_t layer) const { return recompute[layer] == Recompute::Offload; }
  // The streamed layers are evenly spread, so that the other layers' work hides their copies too.
  bool streams(int64_t layer) const {
    const int64_t local = layer - layers.first;
    return (local + 1) * streamed_layers / layers.size() > local * streamed_layers / layers.size();
  }
  bool fetches_layers() const { return shards > 1 || streamed_layers > 0; }
  // LoRA ranks are padded to this multiple, which keeps rows aligned for the tensor cores.
  int64_t lora_rank_multiple() const { return target == at::kCUDA ? 64 : 8; }
};

}  // namespace finetune
