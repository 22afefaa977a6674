#include "generate/stepper.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/strings.h"
#include "ops/dispatch.h"
#include "ops/rows.h"

namespace finetune {
namespace {

using at::Tensor;

void penalise_repeats(const Tensor& logits, const Tensor& seen, double penalty) {
  const Tensor before = logits.gather(1, seen);
  logits.scatter_(1, seen, (before * penalty).where(before < 0, before / penalty));
}

Tensor sample(const Tensor& logits, const Tensor& uniforms, const GenerationConfig& settings) {
  const auto [best, ids] = logits.topk(settings.top_k > 0 ? std::min(settings.top_k, logits.size(1)) : logits.size(1));
  const Tensor chances = (best - best.narrow(1, 0, 1)).div_(settings.temperature).softmax(1, at::kDouble);
  const Tensor up_to = chances.cumsum(1);
  // The likeliest tokens count until they hold top_p together, and the first always does.
  const Tensor last = (up_to < settings.top_p).sum(1, /*keepdim=*/true).clamp_max_(ids.size(1) - 1);
  const Tensor drawn = up_to.gather(1, last) * uniforms;
  return ids.gather(1, (up_to < drawn).sum(1, /*keepdim=*/true)).squeeze(1);
}

constexpr int64_t kRowsSampledAtOnce = 32;
constexpr int64_t kSamplingBytesPerLogit = 48;

Tensor host_tensor(at::Device device, at::IntArrayRef shape, at::ScalarType dtype) {
  const auto bytes = c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
  return ops::host_bytes(device, bytes).view(dtype).view(shape);
}

int64_t count_image_bytes(const ModelSetup& setup, int64_t rows) {
  const std::vector<int64_t> zeros(rows);
  ops::Arena measure;
  const PassInput input({std::vector<int64_t>(rows, 1), {}, zeros, zeros, zeros, zeros, zeros}, setup, measure);
  return measure.peak();
}

}  // namespace

Tensor choose_tokens(const Tensor& logits, const Draws& draws, const GenerationConfig& settings) {
  if (settings.repetition_penalty != 1) penalise_repeats(logits, draws.seen, settings.repetition_penalty);
  const auto [largest, likeliest] = logits.max(1);
  const bool samples = settings.do_sample && settings.temperature > 0;
  return (samples ? sample(logits, draws.uniforms, settings) : likeliest).masked_fill(~largest.isfinite(), -1);
}

Stepper::HostInput::HostInput(at::Device device, at::IntArrayRef shape, at::ScalarType dtype)
    : host(host_tensor(device, shape, dtype)),
      on_device(device.is_cuda() ? at::empty(shape, at::device(device).dtype(dtype)) : host) {}

Tensor Stepper::HostInput::upload(int64_t rows) const {
  const ops::RowRange used{0, rows};
  if (on_device.is_cuda()) ops::copy(used(host), used(on_device));
  return used(on_device);
}

Stepper::Stepper(const BorrowedModel& borrowed, int64_t slots, int64_t capacity)
    : borrowed_(borrowed),
      slots_(slots),
      capacity_(capacity),
      places_(borrowed.place.device, {borrowed.plan.pass_tokens()}, at::kLong),
      uniforms_(borrowed.place.device, {slots, 1}, at::kDouble),
      seen_(borrowed.place.device, {slots, borrowed.config.generation.repetition_penalty != 1 ? capacity : 1},
            at::kLong),
      chosen_(host_tensor(borrowed.place.device, {slots}, at::kLong)) {
  const Placement& place = borrowed.place;
  const ModelSetup& setup = borrowed.model.setup();
  cache_ = at::empty({setup.layers.size(), slots * capacity, 2 * setup.attention.kv_width()},
                     at::device(place.device).dtype(setup.dtype));
  // The twins, and LibTorch's deterministic scatters, make the host wait within a step.
  if (ops::runs_gpu_kernels(place.device) && !borrowed.config.trainer.deterministic) {
    pass_image_ = ops::host_bytes(place.device, count_image_bytes(setup, slots));
  }
}

int64_t Stepper::bytes_per_slot(const ModelSetup& setup, int64_t capacity) {
  return capacity * ((setup.layers.size() * 2 * setup.attention.kv_width() * setup.attention.element_size) + 8);
}

// On a GPU, the graphs have temporaries of their own.
int64_t Stepper::sampling_bytes(const ModelSetup& setup, int64_t rows) {
  const int64_t logits = setup.has_head() ? std::min(rows, kRowsSampledAtOnce) * setup.architecture.vocabulary : 0;
  return logits * kSamplingBytesPerLogit * (setup.target == at::kCUDA ? 2 : 1);
}

TokenIds Stepper::prefill(std::span<const Row> rows) {
  ActivePass active = borrowed_.model.begin(stage(rows, false), 0, PassMode::evaluation());
  return run_stage(active.buffer, rows.size(), [&] { compute(active, false); });
}

TokenIds Stepper::decode(std::span<const Row> rows) {
  Model& model = borrowed_.model;
  // To keep the graphs few, the last row is repeated up to what the 4-bit kernel takes at once anyway.
  std::vector<Row> padded(rows.begin(), rows.end());
  if (pass_image_.defined() && rows.size() > 1) {
    padded.resize(std::min(ops::round_up(std::ssize(rows), kernels::kFusedTokens), slots_), rows.back());
  }
  const Pass pass = stage(padded, true);
  if (const auto known = recorded_.find(padded.size()); known != recorded_.end()) {
    ops::Arena image(pass_image_);
    const PassInput written(pass, model.setup(), image);
    return run_stage(known->second.buffer, rows.size(), known->second.replay);
  }

  ActivePass active = model.begin(pass, 0, PassMode::evaluation());
  TokenIds chosen = run_stage(active.buffer, rows.size(), [&] { compute(active, true); });
  if (!pass_image_.defined()) return chosen;
  const ops::RowRange input{0, count_image_bytes(model.setup(), std::ssize(padded))};  // is first in the pass's arena
  const auto step = [&] {
    ops::copy(input(pass_image_), input(active.kept.bytes()));
    compute(active, true);
  };
  recorded_[padded.size()] = {active.buffer, graphs_.record(step)};
  return chosen;
}

// Only each row's last token is a label, so that the last layer and the head do no more.
Pass Stepper::stage(std::span<const Row> rows, bool decoding) const {
  Pass pass;
  auto* places = places_.host.data_ptr<int64_t>();
  auto* uniforms = uniforms_.host.data_ptr<double>();
  auto* seen = seen_.host.data_ptr<int64_t>();
  for (const auto& [slot, ids, uniform] : rows) {
    pass.lengths.push_back(decoding ? 1 : std::ssize(ids));
    for (int64_t position = std::ssize(ids) - pass.lengths.back(); position < std::ssize(ids); ++position) {
      pass.input_ids.push_back(ids[position]);
      pass.positions.push_back(position);
      *places++ = (slot * capacity_) + position;
    }
    pass.label_tokens.push_back(pass.tokens() - 1);
    *uniforms++ = uniform;
    for (int64_t i = 0, width = seen_.host.size(1); i < width; ++i) *seen++ = ids[std::min(i, std::ssize(ids) - 1)];
  }
  pass.dropout_keys.resize(pass.tokens());
  pass.labels.resize(rows.size());
  return pass;
}

// This rank's layers and, on the last stage, the choice of tokens. The host does not wait.
void Stepper::compute(ActivePass& active, bool decoding) {
  Model& model = borrowed_.model;
  const ModelSetup& setup = model.setup();
  active.input.cache = {cache_, places_.upload(active.input.tokens()), decoding};
  model.forward(active);
  if (!setup.has_head()) return;

  const int64_t count = active.input.labels.size(0);
  const Draws draws{uniforms_.upload(count), seen_.upload(count)};
  ops::for_chunks(count, std::min(kRowsSampledAtOnce, setup.chunk_tokens), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(model.scratch());
    const Tensor logits = model.head()
                              .logits(rows(active.hidden))
                              .narrow(1, 0, setup.architecture.vocabulary)
                              .to(at::kFloat)
                              .contiguous();
    if (const double cap = setup.architecture.logit_cap; cap > 0) logits.div_(cap).tanh_().mul_(cap);
    ops::copy(choose_tokens(logits, {rows(draws.uniforms), rows(draws.seen)}, borrowed_.config.generation),
              rows(chosen_));
  });
}

// Puts `work` between this stage's neighbours, and gives every rank the last stage's tokens.
TokenIds Stepper::run_stage(const Tensor& buffer, size_t rows, const std::function<void()>& work) const {
  const ModelSetup& setup = borrowed_.model.setup();
  Group& group = *borrowed_.place.group;
  if (!setup.embeds()) group.receive(buffer, group.rank() - 1)();
  work();
  if (!setup.has_head()) group.send(buffer, group.rank() + 1)();
  ops::synchronize(buffer.device());

  TokenIds chosen(rows);
  if (setup.has_head()) std::copy_n(chosen_.const_data_ptr<int64_t>(), rows, chosen.begin());
  const std::string of_last_stage =
      group.all_gather_text(std::string(bytes_of(std::span<const int32_t>(chosen)))).back();
  std::memcpy(chosen.data(), of_last_stage.data(), of_last_stage.size());
  if (std::ranges::min(chosen) < 0) {
    throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
  }
  return chosen;
}

}  // namespace finetune
