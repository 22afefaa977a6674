#pragma once

#include <array>

#include "base/json.h"

namespace finetune {

// How a model sees pictures: which tower makes their features, and how the decoder treats their tokens.
struct VisionSpec {
  enum class Tower { Qwen, Gemma3, Gemma4, Idefics3 };
  enum class TwoWay { Nowhere, SlidingLayers, AllLayers };

  Tower tower = Tower::Qwen;
  // config.json. The tower's sizes are read only once a run has pictures.
  Fields file{Json::object(), ""};

  TwoWay two_way = TwoWay::Nowhere;  // where a picture's tokens also see its later tokens
  int64_t deep_layers = 0;           // the tower adds to the output of this many first layers
  int64_t looked_up_id = 0;          // the token whose rows a picture's tokens get from the decoder's tables
  // With sections, RoPE's pairs take turns to follow a token's place in the text, its row and its column. The sections
  // count each kind of pair.
  std::optional<std::array<int64_t, 3>> rope_sections;

  bool sees_both_ways(int64_t window) const {
    return two_way == TwoWay::AllLayers || (two_way == TwoWay::SlidingLayers && window > 0);
  }
};

// For Qwen3-VL and Qwen3.5. `file` is config.json, and `text` its decoder's keys.
VisionSpec qwen3_vl_vision(const Fields& file, const Fields& text);
VisionSpec qwen3_5_vision(const Fields& file, const Fields& text);

}  // namespace finetune
