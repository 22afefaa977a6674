#include "adapter/merged_weights.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"
#include "dist/launch/signals.h"
#include "weights/bnb_format.h"

namespace finetune {
namespace {

constexpr const char* kScore = "score.weight";

void heed_signals() {
  if (stop_signal() == 0) return;
  throw Error(static_cast<ExitCode>(exit_code_for_signal(stop_signal())),
              fmt::format("stopped by {} before the model was written.", signal_name(stop_signal())));
}

}  // namespace

MergedWeights::MergedWeights(WeightReader& reader, AdapterValues adapter, MergeInto into)
    : reader_(reader), adapter_(std::move(adapter)), into_(into) {
  const Architecture& model = architecture();
  for (const ModulePlace& place : model.places({0, model.depth()}))
    places_.emplace(model.weight_path(place) + ".weight", place);
  const std::string head = model.own_head_path() + ".weight";
  for (const std::string& name : files().names()) {
    if (name != head && !bnb::is_side_tensor(name) && !name.ends_with("rotary_emb.inv_freq")) names_.push_back(name);
  }
  if (is_reward_model() || !tied()) names_.push_back(is_reward_model() ? kScore : head);
}

std::optional<ModulePlace> MergedWeights::place_of(const std::string& name) const {
  const auto found = places_.find(name);
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

at::ScalarType MergedWeights::stored_type() const {
  const Architecture& model = architecture();
  const Tensor embedding = files().floats(model.embedding_path() + ".weight", {model.stored_vocabulary, model.hidden});
  return embedding.element_size() == 2 ? embedding.scalar_type() : at::kFloat;
}

Tensor MergedWeights::base_of(const ModulePlace& place) {
  heed_signals();
  return into_ == MergeInto::Trained ? reader_.held(place).expanded() : reader_.original(place);
}

void MergedWeights::merge(const ModulePlace& place, const Tensor& weight) const {
  const std::optional<ops::LoraModule> module = adapter_.module(place);
  if (!module) return;
  add_low_rank(*module, 1, weight);
  if (!module->magnitudes.defined()) return;
  weight.mul_(module->magnitudes.to(weight.device()).div(weight.norm(2, 1).clamp_min(1e-30)).unsqueeze(1));
}

Tensor MergedWeights::embedding_matrix(bool of_head) {
  const Architecture& model = architecture();
  const std::string module = of_head ? model.head_path() : model.embedding_path();
  const std::vector<int64_t> stored = {model.stored_vocabulary, model.hidden};
  Tensor matrix = of_head ? adapter_.head() : adapter_.embedding();
  if (!matrix.defined())
    matrix =
        bnb::is_quantised(files(), module) ? dequantised(module, stored) : files().floats(module + ".weight", stored);
  if (const int64_t added = model.vocabulary - matrix.size(0); added > 0)
    matrix = at::cat({matrix, matrix.new_zeros({added, model.hidden})});
  if (!adapter_.flat.defined()) return matrix;

  const AdapterLayout& layout = *adapter_.layout;
  if (const Tensor rows = (of_head ? layout.head_rows() : layout.embedding_rows()).in(adapter_.flat); rows.defined()) {
    const Tensor ids = at::tensor(of_head ? layout.style().head_ids : layout.style().embedding_ids);
    matrix = matrix.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).index_copy_(0, ids, rows);
  }
  if (const auto lora = layout.head_lora(adapter_.flat); lora && of_head) {
    matrix = matrix.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    add_low_rank(*lora, 1, matrix);
  }
  return matrix;
}

Tensor MergedWeights::dequantised(const std::string& module, at::IntArrayRef shape) {
  const Tensor weight = at::empty(shape, reader_.device());
  reader_.read(module, weight);
  return weight.cpu();
}

Tensor MergedWeights::read(const std::string& name) {
  const Architecture& model = architecture();
  heed_signals();
  if (const auto place = place_of(name)) {
    const Tensor weight = base_of(*place);
    merge(*place, weight);
    return weight.cpu();
  }
  if (name == kScore && is_reward_model()) return adapter_.scalar();
  if (name == model.embedding_path() + ".weight") return embedding_matrix(/*of_head=*/false);
  if (name == model.own_head_path() + ".weight") return embedding_matrix(/*of_head=*/true);
  const std::string module = name.substr(0, name.rfind('.'));  // as of a vision tower
  if (name.ends_with(".weight") && bnb::is_quantised(files(), module))
    return dequantised(module, bnb::shape_of(files(), module));
  return files().tensor(name);
}

}  // namespace finetune
