#pragma once

#include "adapter/merged_model.h"
#include "run/choices.h"

// How much of an adapter's change to the weights survives rounding. If D is the change and S is the stored change, the
// share is <S, D> / <D, D>: to first order, the share of the gain in loss. Where the base's weights lie on the stored
// type's grid, a change of under half the spacing rounds back, so S is 0. Where they lie between the grid's values,
// rounding only adds noise, and S is D on average.
namespace finetune {

// Some rows of a matrix that the adapter changes, in float32.
struct ChangedRows {
  std::string name;                  // in the model's files
  std::optional<ModulePlace> place;  // unset for the embedding and the head
  Tensor indices;                    // [rows]
  Tensor base;                       // [rows, in]
  Tensor merged;
};

// Returns S for the rows.
using StoredChange = std::function<Tensor(const ChangedRows&)>;

// The share over up to eight evenly spaced adapted layers, or over the embedding and the head if those keep less.
// Returns nothing if the adapter changes no weight.
std::optional<double> measure_kept(WeightReader& reader, const AdapterValues& adapter, MergeInto into,
                                   const StoredChange& stored);

// The share for an adapter whose A and B are stored apart from the base.
std::optional<double> measure_kept_in_factors(const Architecture& model, const AdapterValues& adapter, StoredType type);

}  // namespace finetune
