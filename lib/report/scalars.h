#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

// A run's records as flat lists, for trackers and comparisons.
namespace finetune {

using Scalars = std::vector<std::pair<std::string, double>>;

// Of a line of metrics.jsonl, with names such as train/loss.
Scalars scalars_of(const Json& event);

// Of summary.json, with names such as test_loss and test_accuracy.
Scalars scores_of(const Json& summary);

// By dotted key. A list of scalars is one value.
std::vector<std::pair<std::string, OrderedJson>> flatten_settings(const OrderedJson& config,
                                                                  const std::string& section = "");

}  // namespace finetune
