#include "export/kept_change.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <cmath>
#include <set>

#include "export/gguf_file.h"

namespace finetune {
namespace {

constexpr size_t kMostLayers = 8;
constexpr int64_t kMostExperts = 8;  // of a layer
constexpr int64_t kMostTokenRows = 4096;

struct InnerProducts {
  double stored = 0;  // <S, D>
  double whole = 0;   // <D, D>

  void add(const ChangedRows& rows, const StoredChange& stored_change) {
    const Tensor change = rows.merged - rows.base;
    stored += stored_change(rows).mul(change).sum(at::kDouble).item<double>();
    whole += change.square().sum(at::kDouble).item<double>();
  }

  // An overflow keeps nothing.
  std::optional<double> share() const {
    if (whole == 0) return std::nullopt;
    return std::isfinite(stored) ? std::clamp(stored / whole, 0.0, 1.0) : 0;
  }
};

std::vector<ModulePlace> sample_places(const Architecture& model, const AdapterValues& adapter) {
  std::vector<ModulePlace> places = model.places();
  const int64_t expert_stride = ops::ceil_div(model.experts().count, kMostExperts);
  std::erase_if(places, [&](const ModulePlace& place) {
    return (place.expert > 0 && place.expert % expert_stride != 0) || !adapter.module(place);
  });
  std::set<int64_t> layers;
  for (const ModulePlace& place : places) layers.insert(place.layer);
  const auto stride = static_cast<ptrdiff_t>((layers.size() + kMostLayers - 1) / kMostLayers);
  std::erase_if(places, [&](const ModulePlace& place) {
    return std::distance(layers.begin(), layers.find(place.layer)) % stride != 0;
  });
  return places;
}

ChangedRows changed_tokens(const std::string& name, const Tensor& base, const Tensor& merged) {
  const Tensor all = (merged != base).any(1).nonzero().flatten();
  const Tensor indices = all.slice(0, 0, all.size(0), (all.size(0) / kMostTokenRows) + 1);
  const auto rows_of = [&](const Tensor& matrix) { return matrix.index_select(0, indices).to(at::kFloat); };
  return {name, std::nullopt, indices, rows_of(base), rows_of(merged)};
}

}  // namespace

std::optional<double> measure_kept(WeightReader& reader, const AdapterValues& adapter, MergeInto into,
                                   const StoredChange& stored) {
  if (!adapter.flat.defined()) return std::nullopt;
  MergedWeights weights(reader, adapter, into);
  const Architecture& model = weights.architecture();
  InnerProducts layers;
  for (const ModulePlace& place : sample_places(model, adapter)) {
    const Tensor base = weights.base_of(place);
    const Tensor merged = base.clone();
    weights.merge(place, merged);
    layers.add({model.weight_path(place) + ".weight", place, at::arange(place.out), base, merged}, stored);
  }

  InnerProducts tokens;
  MergedWeights unchanged(reader, {}, into);
  std::vector<std::string> names;
  if (adapter.layout->style().trains_embedding()) names.push_back(model.embedding_path() + ".weight");
  const bool changes_head = adapter.layout->style().changes_embeddings() || adapter.layout->has_head_lora();
  if (changes_head && !weights.tied() && !weights.is_reward_model()) names.push_back(model.naming.head + ".weight");
  for (const std::string& name : names) {
    const ChangedRows rows = changed_tokens(name, unchanged.read(name), weights.read(name));
    if (rows.indices.numel() > 0) tokens.add(rows, stored);
  }
  if (!layers.share() || !tokens.share()) return layers.share() ? layers.share() : tokens.share();
  return std::min(layers.share(), tokens.share());
}

// With the rounded factors A' and B', <B'A', BA> is the sum of (B'^T B) * (A' A^T). Both products are only [r, r].
std::optional<double> measure_kept_in_factors(const Architecture& model, const AdapterValues& adapter,
                                              StoredType type) {
  InnerProducts sums;
  for (const ModulePlace& place : model.places()) {
    const std::optional<ops::LoraModule> module = adapter.module(place);
    if (!module) continue;
    const Tensor a = module->a;
    const Tensor b = module->b * module->scale;
    const auto with_change = [&](const Tensor& other_b, const Tensor& other_a) {
      return other_b.t().mm(b).mul(other_a.mm(a.t())).sum(at::kDouble).item<double>();
    };
    sums.stored += with_change(as_stored(b, type), as_stored(a, type));
    sums.whole += with_change(b, a);
  }
  return sums.share();
}

}  // namespace finetune
