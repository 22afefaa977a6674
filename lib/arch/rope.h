#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "base/json.h"
#include "config/config.h"

namespace finetune {

// Rotary position embedding: how fast each pair of a head's channels rotates with the position.
struct Rope {
  struct Speeds {
    std::vector<float> frequencies;  // [pairs]
    float amplitude = 1;             // of cos and sin
  };

  int64_t usual_length = std::numeric_limits<int64_t>::max();  // rows up to this long rotate at the usual speeds
  Speeds usual;
  Speeds beyond;              // longrope's speeds for longer rows
  double dynamic_factor = 0;  // dynamic scaling's factor for longer rows
  double theta = 0;
  double yarn_factor = 0;  // set only for YaRN with the default ramp, which a factor and a length describe fully
  int64_t yarn_length = 0;
  bool yarn_truncates = true;  // the ends of that ramp are rounded to whole pairs

  int64_t pairs() const { return std::ssize(usual.frequencies); }
  Speeds speeds(int64_t row_length) const;
};

// Where config.json describes one RoPE.
struct RopeKeys {
  Fields parameters;  // rope_scaling or rope_parameters
  double theta;       // applies unless `parameters` has a rope_theta
};

// Some families key rope_parameters by `layer_type`, such as "full_attention".
RopeKeys find_rope_keys(const Fields& config, const std::string& layer_type = "");
Rope read_rope(const Fields& config, const RopeKeys& keys, int64_t head_size, int64_t context);

// Writes model_parameters.rope_scaling, if it is set, into the decoder's part of a config.json.
void override_rope_scaling(const ModelParameters& parameters, Json& config);

}  // namespace finetune
