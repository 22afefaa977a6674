#include "model/model.h"

#include <ATen/ops/scalar_tensor.h>

#include "kernels/random.h"
#include "ops/device.h"
#include "ops/random.h"
#include "ops/rows.h"
#include "weights/base_weights.h"

namespace finetune {
namespace {

using ops::Direction;

std::vector<ByProjection<LoraGroup>> lora_groups(const AdapterLayout& adapter, LayerRange layers, const Tensor& flat) {
  std::vector<ByProjection<LoraGroup>> groups(layers.size());
  for (int64_t layer = layers.first; layer < layers.end; ++layer) {
    for (const Projection projection : kProjections) {
      groups[layer - layers.first][projection] = adapter.group(layer, projection, flat);
    }
  }
  return groups;
}

}  // namespace

Model::Model(ModelSetup setup, const AdapterLayout& adapter, at::Device device, const Footprint& footprint,
             Group* group, const Tensor& loaded)
    : setup_(std::move(setup)),
      footprint_(footprint),
      adapter_(adapter),
      frozen_(loaded.defined() ? ops::Arena(loaded) : ops::Arena(device, footprint.base)),
      fixed_(device, footprint.fixed),
      base_(setup_, adapter.style().embedding || adapter.style().head, frozen_, group),
      parameters_(fixed_.take({adapter.size()}, at::kFloat)),
      gradients_(fixed_.take({(setup_.trains ? adapter.size() : 0) + kTallies}, at::kFloat)),
      lora_(lora_groups(adapter, setup_.layers, parameters_)),
      lora_gradients_(setup_.trains ? lora_groups(adapter, setup_.layers, gradients_) : lora_),  // or just their shapes
      spare_(ops::round_up(adapter.most_ranks(), setup_.rank_multiple())),
      expander_(setup_, base_, lora_, spare_, adapter.style().dora, fixed_),
      context_{setup_, base_, expander_, scratch_, spare_, adapter.style().embedding} {
  ops::clear(gradients_);
}

void Model::load(const WeightFiles& files, const Tensor& removed) {
  WeightReader reader(files, setup_, fixed_.device(), AdapterValues{&adapter_, removed});
  BaseLoader(reader, base_).load();
}

void Model::refresh_tables() const {
  const AdapterValues values{&adapter_, parameters_};
  for (const auto& [trained, table] : {std::pair{values.embedding(), base_.embedding}, {values.head(), base_.head}}) {
    if (trained.defined() && table.defined()) ops::copy(trained, table.narrow(0, 0, trained.size(0)));
  }
}

void Model::prepare(int slots) {
  const at::Device device = fixed_.device();
  expander_.measure_fp8_scales();
  if (device.is_cuda()) ops::release_gpu_memory();
  scratch_ = ops::Arena(device, footprint_.scratch);
  for (int slot = 0; slot < slots; ++slot) {
    slots_.push_back({{device, footprint_.kept}, ops::Arena(ops::host_bytes(device, footprint_.parked))});
  }
}

Flight Model::begin(const Pass& pass, int slot, std::optional<uint64_t> dropout_seed) {
  auto& [kept, parked] = slots_.at(slot);
  kept.clear();
  parked.clear();
  const int64_t width = setup_.architecture.hidden;
  Flight flight{{pass, setup_, kept}, dropout_seed, kept, kept.take({pass.tokens(), width + spare_}, setup_.dtype)};
  flight.hidden = flight.buffer.narrow(1, 0, width);

  int64_t most_offloaded = 0;
  for (int64_t index = setup_.layers.first; dropout_seed && index < setup_.layers.end; ++index) {
    if (!setup_.offloads(index)) continue;
    ops::Arena measure;
    layer(index, flight).take_activations(measure, Recompute::Offload);
    most_offloaded = std::max(most_offloaded, measure.peak());
  }
  if (most_offloaded > 0) flight.offload.emplace(kept, parked, most_offloaded);
  return flight;
}

void Model::forward(Flight& flight) {
  if (setup_.embeds()) embed(flight);
  expander_.set_form(form_for(flight));
  for (int64_t index = setup_.layers.first; index < setup_.layers.end; ++index) {
    const Layer current = layer(index, flight);
    const auto run = [&](ops::Arena& arena) {
      const Activations& kept =
          flight.activations.emplace_back(current.take_activations(arena, setup_.recompute[index]));
      if (!skipped(index, Direction::Forward)) current.forward(flight.hidden, kept);
    };
    if (!flight.dropout_seed) {
      const ops::Arena::Scope one_layer(flight.kept);
      run(flight.kept);
    } else if (setup_.offloads(index)) {
      ops::Arena buffer = flight.offload->open(index);
      run(buffer);
      flight.offload->store(index, buffer);
    } else {
      run(flight.kept);
    }
  }
}

void Model::add_loss(Flight& flight, double gradient_scale, const Scores& scores) {
  if (skips_layer_ && skips_layer_(setup_.layers.end - 1)) return;
  const Tensor& labels = flight.input.labels;
  head().loss(flight.hidden.narrow(0, 0, labels.size(0)), labels, gradient_scale, scores);
}

void Model::backward(Flight& flight) {
  const ops::Arena::Scope scope(scratch_);
  const ops::Operand gradient = context_.with_fp8(flight.hidden);
  ops::cast_to_fp8(gradient);
  for (int64_t index = setup_.layers.end - 1; index >= setup_.layers.first; --index) {
    if (flight.offload) {
      flight.offload->fetch(index);
      flight.offload->prefetch(index - 1);
    }
    if (skipped(index, Direction::Backward)) continue;
    layer(index, flight).backward(gradient, flight.activations[index - setup_.layers.first]);
  }
  if (setup_.embeds() && adapter_.style().embedding) add_embedding_gradient(flight);
}

void Model::idle(Direction direction) {
  for (int64_t step = 0; step < setup_.layers.size(); ++step) {
    skip(direction == Direction::Forward ? setup_.layers.first + step : setup_.layers.end - 1 - step, direction);
  }
}

Layer Model::layer(int64_t index, Flight& flight) const {
  return {context_,
          index,
          lora_gradients_[index - setup_.layers.first],
          flight.input,
          {{}, flight.dropout_seed.value_or(0), flight.dropout_seed ? adapter_.style().dropout : 0}};
}

// Rounded first, as Transformers does.
double Model::embedding_scale() const {
  return at::scalar_tensor(setup_.architecture.embedding_scale, setup_.dtype).item<double>();
}

void Model::embed(const Flight& flight) const {
  const PassInput& input = flight.input;
  ops::gather_rows(base_.embedding, input.input_ids, flight.hidden);
  ops::scale(flight.hidden, embedding_scale());
  if (!flight.dropout_seed || setup_.noise_alpha == 0) return;
  const uint64_t seed = kernels::fold(*flight.dropout_seed, setup_.architecture.depth());  // which no layer has
  ops::add_noise(input.dropout_keys, input.row_lengths, seed, setup_.noise_alpha, flight.hidden);
}

void Model::add_embedding_gradient(const Flight& flight) {
  ops::for_chunks(flight.input.tokens(), setup_.chunk_tokens, [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(scratch_);
    const Tensor gradient = rows(flight.hidden);
    ops::add_to_rows(gradient, rows(flight.input.input_ids), embedding_scale(),
                     scratch_.take(gradient.sizes(), at::kFloat), adapter_.embedding().in(gradients_));
  });
}

// FP8 is for training alone: evaluation measures the model as it will be used. With more tokens than the fused kernel
// takes at once, an expansion is shared by enough of them to pay.
Expander::Form Model::form_for(const Flight& flight) const {
  if (flight.dropout_seed && setup_.fp8) return Expander::Form::Fp8;
  const PassInput& input = flight.input;
  const bool direct =
      !setup_.quantization || (setup_.quantization->bits == 4 && input.tokens() <= kernels::kFusedTokens);
  const bool decodes = input.cache && input.cache->decoding;
  return decodes && direct && !adapter_.style().dora ? Expander::Form::Frozen : Expander::Form::Wide;
}

bool Model::skipped(int64_t index, Direction direction) {
  const bool skips = skips_layer_ && skips_layer_(index);
  if (skips) skip(index, direction);
  return skips;
}

void Model::skip(int64_t index, Direction direction) {
  if (setup_.shards == 1) return;
  const bool forward = direction == Direction::Forward;
  expander_.advance(index, forward ? Expander::Half::Attention : Expander::Half::Tail, direction);
  expander_.advance(index, forward ? Expander::Half::Tail : Expander::Half::Attention, direction);
}

}  // namespace finetune
