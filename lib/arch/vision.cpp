#include "arch/vision.h"

#include "arch/rope.h"

namespace finetune {
namespace {

using RopeSections = std::array<int64_t, 3>;

VisionSpec qwen_vision(const Fields& text, const RopeSections& usual) {
  return {.rope_sections = find_rope_keys(text).parameters.get<RopeSections>("mrope_section", usual)};
}

}  // namespace

VisionSpec qwen3_vl_vision(const Fields& file, const Fields& text) {
  VisionSpec spec = qwen_vision(text, {24, 20, 20});
  const std::vector<int64_t> usual = {8, 16, 24};
  spec.deep_layers =
      std::ssize(file.object("vision_config").get<std::vector<int64_t>>("deepstack_visual_indexes", usual));
  return spec;
}

VisionSpec qwen3_5_vision(const Fields& /*file*/, const Fields& text) { return qwen_vision(text, {11, 11, 10}); }

}  // namespace finetune
