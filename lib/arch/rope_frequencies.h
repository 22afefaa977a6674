#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace finetune {

class Fields;

// How fast each pair of a head turns with position.
struct Rope {
  struct Speeds {
    std::vector<float> frequencies;  // [pairs]
    float amplitude = 1;             // of cos and sin
  };

  // Rows up to this long all turn at `usual` speeds.
  int64_t usual_length = std::numeric_limits<int64_t>::max();
  Speeds usual;
  Speeds beyond;              // longrope's, for longer rows
  double dynamic_factor = 0;  // dynamic scaling's, likewise
  double theta = 0;

  int64_t pairs() const { return std::ssize(usual.frequencies); }
  Speeds speeds(int64_t row_length) const;
};

// `parameters` is config.json's rope_scaling or rope_parameters, and `theta` applies unless it has its own.
Rope read_rope(const Fields& config, const Fields& parameters, double theta, int64_t head_size, int64_t context);

}  // namespace finetune
