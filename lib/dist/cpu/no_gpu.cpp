#include "dist/group.h"

namespace finetune {

std::unique_ptr<Group> make_nccl_group(const World& /*world*/, const std::string& /*name*/, at::Device /*device*/,
                                       std::unique_ptr<Group> /*host*/) {
  throw ConfigError("this build has no CUDA, so its ranks cannot use GPUs. Use --device cpu.");
}

}  // namespace finetune
