#pragma once

#include <functional>

#include "base/json.h"
#include "config/node.h"

namespace finetune {

// One key of a sweep: either a grid of values, or a way to draw one.
struct Parameter {
  std::string key;
  std::vector<OrderedJson> grid;
  std::function<OrderedJson(uint64_t random_bits)> draw;
};

// An entry of hyperopt.parameters. Its problems go to the findings.
Parameter read_parameter(const Node& entry, Findings& findings);

// Scalars that read as numbers or truth values become those.
OrderedJson to_value(const Node& node);

}  // namespace finetune
