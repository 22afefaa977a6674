#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace finetune::tokenizers {

// Rewrites text before it is split.
class Normalizer {
 public:
  using Step = std::function<std::string(std::string_view)>;

  explicit Normalizer(const Json& description);
  std::string operator()(std::string_view text) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace finetune::tokenizers
