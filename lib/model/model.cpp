#include "model/model.h"

#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "kernels/random.h"
#include "model/layer_inputs.h"
#include "model/pictures.h"
#include "ops/device.h"
#include "ops/dispatch.h"
#include "ops/rowwise.h"
#include "ops/tensors.h"

namespace finetune {
namespace {

using ops::Direction;

constexpr int64_t kFusedTokensOnCpu = 48;

// With more tokens than this, dequantising first is faster.
int64_t usual_rows_from_codes(const ModelSetup& setup) {
  if (setup.target == at::kCPU) return kFusedTokensOnCpu;
  return ops::suits_four_bit_projection(setup.target, setup.dtype, setup.architecture.hidden)
             ? kernels::kProjectionTokens
             : kernels::kFusedTokens;
}

std::vector<LayerLora> lora_groups(const AdapterLayout& adapter, LayerRange layers, const Tensor& flat) {
  std::vector<LayerLora> groups;
  for (int64_t layer = layers.first; layer < layers.end; ++layer) groups.push_back(adapter.layer(layer, flat));
  return groups;
}

}  // namespace

Model::Model(ModelSetup setup, const AdapterLayout& adapter, at::Device device, const Footprint& footprint,
             Group* group, const BaseBytes& loaded)
    : setup_(std::move(setup)),
      footprint_(footprint),
      adapter_(adapter),
      frozen_(loaded.defined() ? ops::Arena(loaded.device) : ops::Arena(device, footprint.base)),
      streamed_(loaded.defined() ? loaded.host : ops::host_bytes(device, footprint.streamed)),
      fixed_(device, footprint.fixed),
      decoding_{usual_rows_from_codes(setup_)},
      base_(setup_, adapter.style().unties(), {frozen_, streamed_, fixed_}, group),
      parameters_(fixed_.take({adapter.size()}, at::kFloat)),
      gradients_(
          fixed_.take({(setup_.trains ? adapter.size() : 0) + kTallies + ExpertBalance::size(setup_)}, at::kFloat)),
      balance_(setup_, tallies().slice(0, kTallies), fixed_),
      embeddings_(setup_, adapter, base_, parameters_, setup_.trains ? gradients_ : Tensor(), fixed_),
      lora_(lora_groups(adapter, setup_.layers, parameters_)),
      lora_gradients_(setup_.trains ? lora_groups(adapter, setup_.layers, gradients_) : lora_),  // or just their shapes
      spare_(ops::round_up(adapter.max_lora_rank(), setup_.lora_rank_multiple())),
      dequantiser_(setup_, base_, lora_, spare_, adapter.style().dora, fixed_),
      context_{setup_, base_, dequantiser_, scratch_, spare_, adapter.style().trains_embedding()} {
  ops::clear(gradients_);
}

void Model::load(const WeightFiles& files, const Tensor& removed) {
  WeightReader reader(files, setup_, fixed_.device(), AdapterValues{&adapter_, removed});
  base_.load(reader);
}

VocabularyHead Model::head(const ops::Dropout& dropout) {
  HeadAdapter adapter = embeddings_.head();
  adapter.dropout = dropout;
  return {setup_, base_, scratch_, adapter};
}

void Model::swap_parameters(const Tensor& other) {
  const ops::Arena::Scope scope(scratch_);
  const int64_t bytes = scratch_.bytes().numel() / ops::Arena::kAlignment * ops::Arena::kAlignment;
  const Tensor spare = scratch_.take({bytes / 4}, at::kFloat);
  ops::for_chunks(parameters_.numel(), spare.numel(), [&](ops::RowRange part) {
    const Tensor kept = spare.narrow(0, 0, part.count).copy_(part(parameters_));
    part(parameters_).copy_(part(other));
    part(other).copy_(kept);
  });
}

void Model::prepare(int slots) {
  const at::Device device = fixed_.device();
  dequantiser_.measure_fp8_scales();
  if (device.is_cuda()) ops::release_gpu_memory();
  if (ops::runs_cpu_kernels(device)) serial_.emplace();
  ops::Arena dequantised(device, footprint_.dequantised);
  dequantiser_.keep_layers(dequantised);
  scratch_ = ops::Arena(device, footprint_.scratch);
  activations_ = ops::Arena(device, footprint_.activations(slots)).bytes();
  for (int slot = 0; slot < slots; ++slot) {
    slots_.push_back({ops::Arena(activations_.narrow(0, slot * footprint_.kept, footprint_.kept)),
                      ops::Arena(ops::host_bytes(device, footprint_.parked))});
  }
}

ActiveMicroBatch Model::begin(const MicroBatch& micro_batch, int slot, ForwardMode mode) {
  auto& [kept, parked] = slots_.at(slot);
  kept.clear();
  parked.clear();
  const int64_t width = setup_.architecture.hidden;
  const int64_t keys = setup_.architecture.shared_key_width();
  const int64_t inputs = setup_.architecture.depth() * setup_.architecture.layer_input_size;
  const std::array sizes = {width,
                            spare_,
                            keys,
                            inputs,
                            mode.training ? keys : 0,
                            mode.training && context_.embedding_trains ? inputs : 0,
                            setup_.deep_width()};
  ActiveMicroBatch active{{micro_batch, setup_, kept},
                          mode,
                          kept,
                          kept.take({micro_batch.tokens(), std::reduce(sizes.begin(), sizes.end())}, setup_.dtype)};
  std::vector<Tensor> parts;
  for (int64_t first = 0; const int64_t size : sizes) {
    parts.push_back(size > 0 ? ops::narrow(active.buffer, 1, first, size) : Tensor());
    first += size;
  }
  active.hidden = parts[0];
  active.input.shared = {.keys = parts[2],
                         .d_keys = parts[4],
                         .layer_inputs = parts[3],
                         .d_layer_inputs = parts[5],
                         .deep_features = parts[6]};

  int64_t most_offloaded = 0;
  for (int64_t index = setup_.layers.first; mode.training && index < setup_.layers.end; ++index) {
    if (!setup_.offloads(index)) continue;
    ops::Arena measure;
    layer(index, active, measure);
    most_offloaded = std::max(most_offloaded, measure.peak());
  }
  if (most_offloaded > 0) active.offload.emplace(kept, parked, most_offloaded);
  return active;
}

void Model::forward(ActiveMicroBatch& active) {
  if (setup_.embeds()) embed(active, {0, active.input.tokens()}, active.hidden);
  if (setup_.embeds() && setup_.sees_pictures) place_pictures(setup_, active.input, active.hidden, scratch_);
  if (active.input.looked_up.defined()) compute_layer_inputs(context_, active.input, active.hidden);
  dequantiser_.set_form(form_for(active));
  for (int64_t index = setup_.layers.first; index < setup_.layers.end; ++index) {
    const auto run = [&](ops::Arena& kept) {
      Layer current = layer(index, active, kept);
      if (!skipped(index, Direction::Forward)) current.forward(active.hidden);
      return current;
    };
    if (!active.mode.training) {
      const ops::Arena::Scope one_layer(active.kept);
      run(active.kept);
    } else if (setup_.offloads(index)) {
      ops::Arena buffer = active.offload->open(index);
      active.layers.push_back(run(buffer));
      active.offload->store(index, buffer);
    } else {
      active.layers.push_back(run(active.kept));
    }
    add_deep_features(setup_, active.input, index, active.hidden);
  }
}

void Model::score(ActiveMicroBatch& active, const MicroBatch& micro_batch, const LossFunction& loss) {
  if (skips_layer_ && skips_layer_(setup_.layers.end - 1)) return;
  const Tensor& labels = active.input.labels;
  const ScalarUse use = adapter_.style().scalar;
  LossInput output{micro_batch,
                   active.hidden.narrow(0, 0, labels.size(0)),
                   {labels, active.input.label_counts},
                   active.mode.training,
                   {},
                   {},
                   scratch_};
  const ops::Dropout dropout{active.input.label_dropout_keys,
                             kernels::hash_combine(active.mode.seed, setup_.architecture.depth() + 1),
                             active.mode.training ? adapter_.style().dropout : 0};
  if (use != ScalarUse::Reward) output.vocabulary.emplace(head(dropout));
  if (use != ScalarUse::None) {
    const AdapterTensor& weight = adapter_.scalar();
    output.scalar.emplace(setup_, base_, scratch_, weight.in(parameters_),
                          setup_.trains ? weight.in(gradients_) : Tensor());
  }
  loss.score(output);
}

void Model::backward(ActiveMicroBatch& active) {
  const ops::Arena::Scope scope(scratch_);
  const ops::Operand gradient = context_.with_fp8(active.hidden);
  ops::cast_to_fp8(gradient);
  for (const Tensor& shared : {active.input.shared.d_keys, active.input.shared.d_layer_inputs}) {
    if (shared.defined() && setup_.has_head()) ops::clear(shared);
  }
  for (int64_t index = setup_.layers.end - 1; index >= setup_.layers.first; --index) {
    if (active.offload) {
      active.offload->fetch(index);
      active.offload->prefetch(index - 1);
    }
    if (!skipped(index, Direction::Backward)) active.layers[index - setup_.layers.first].backward(gradient);
  }
  if (setup_.embeds() && adapter_.style().trains_embedding()) add_embedding_gradient(active);
}

void Model::idle(Direction direction) {
  for (int64_t step = 0; step < setup_.layers.size(); ++step) {
    skip(direction == Direction::Forward ? setup_.layers.first + step : setup_.layers.end - 1 - step, direction);
  }
}

Layer Model::layer(int64_t index, ActiveMicroBatch& active, ops::Arena& kept) const {
  return {{context_, index, lora_gradients_[index - setup_.layers.first], active.input,
           kernels::hash_combine(active.mode.seed, index), active.mode.of_step ? adapter_.style().dropout : 0,
           active.mode.of_step ? &balance_ : nullptr},
          kept};
}

// Rounded first, as Transformers does.
double Model::embedding_scale() const {
  return at::scalar_tensor(setup_.architecture.embedding_scale, setup_.dtype).item<double>();
}

void Model::embed(const ActiveMicroBatch& active, ops::RowRange rows, const Tensor& out) const {
  const MicroBatchInput& input = active.input;
  ops::gather_rows(base_.embedding, rows(input.input_ids), out);
  ops::scale(out, embedding_scale());
  if (!active.mode.of_step || setup_.noise_alpha == 0) return;
  const uint64_t seed =
      kernels::hash_combine(active.mode.seed, setup_.architecture.depth());  // unlike any layer's seed
  ops::add_noise(rows(input.dropout_keys), rows(input.row_lengths), seed, setup_.noise_alpha, out);
}

void Model::add_embedding_gradient(const ActiveMicroBatch& active) {
  ops::for_chunks(active.input.tokens(), setup_.chunk_tokens, [&](ops::RowRange rows) {
    if (active.input.shared.d_layer_inputs.defined()) {
      const ops::Arena::Scope scope(scratch_);
      const Tensor embedded = scratch_.take({rows.count, setup_.architecture.hidden}, setup_.dtype);
      embed(active, rows, embedded);
      add_layer_inputs_gradient(context_, active.input, rows, embedded, rows(active.hidden));
    }
    clear_picture_rows(active.input, rows, rows(active.hidden));
    embeddings_.add_gradient(rows(active.hidden), rows(active.input.input_ids), embedding_scale(), scratch_);
  });
}

// FP8 is for training alone: evaluation measures the model as it will be used.
Dequantiser::Form Model::form_for(const ActiveMicroBatch& active) const {
  if (active.mode.fp8 && setup_.fp8) return Dequantiser::Form::Fp8;
  const MicroBatchInput& input = active.input;
  const bool cpu = setup_.target == at::kCPU;
  const bool few = input.tokens() <= decoding_.most_rows_from_codes;
  const DirectMatmul when = setup_.format().direct;
  const bool direct = when == DirectMatmul::Always || (when == DirectMatmul::FewTokens && few);
  const bool generates = input.cache && (input.cache->decoding || cpu);
  return generates && direct && !adapter_.style().dora ? Dequantiser::Form::Frozen : Dequantiser::Form::Wide;
}

bool Model::skipped(int64_t index, Direction direction) {
  const bool skips = skips_layer_ && skips_layer_(index);
  if (skips) skip(index, direction);
  return skips;
}

void Model::skip(int64_t index, Direction direction) {
  if (setup_.shards == 1) return;
  const bool forward = direction == Direction::Forward;
  dequantiser_.advance(index, forward ? Dequantiser::Phase::Mixing : Dequantiser::Phase::PerToken, direction);
  dequantiser_.advance(index, forward ? Dequantiser::Phase::PerToken : Dequantiser::Phase::Mixing, direction);
}

}  // namespace finetune
