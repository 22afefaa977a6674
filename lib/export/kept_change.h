#pragma once

#include "adapter/merged_weights.h"
#include "run/choices.h"

// How much of an adapter's change to the weights survives their rounding. With D the change and S what is stored of it,
// that is <S, D> / <D, D>: to first order, the share of the gain in loss. Rounding a change of under half a step gives
// back the base's own value, so S is 0. Rounding from between two steps only adds noise, and S is D on average.
namespace finetune {

// Some rows of a matrix that the adapter changes, in float32.
struct ChangedRows {
  std::string name;                  // in the model's files
  std::optional<ModulePlace> place;  // unless it is the embedding or the head
  Tensor indices;                    // [rows]
  Tensor base;                       // [rows, in]
  Tensor merged;
};

// S for those rows.
using StoredChange = std::function<Tensor(const ChangedRows&)>;

// Over up to eight adapted layers, evenly spaced, or over the embedding and the head if those keep less. Nothing if the
// adapter changes no weight.
std::optional<double> measure_kept(WeightReader& reader, const AdapterValues& adapter, MergeInto into,
                                   const StoredChange& stored);

// For an adapter whose factors are stored apart from the base.
std::optional<double> measure_kept_in_factors(const Architecture& model, const AdapterValues& adapter, StoredType type);

}  // namespace finetune
