#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tokenizers/pattern.h"

namespace finetune::tokenizers {

// What the normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json have in common.

// An object's member, or null.
const Json& member(const Json& object, const char* key);

// The steps in order. A `Sequence` lists its own under `key`, and null has none.
std::vector<const Json*> list_steps(const Json& description, const char* key);

[[noreturn]] void refuse_step(std::string_view stage, const Json& step);

// The step's {"String": ...} or {"Regex": ...}.
Pattern read_pattern(const Json& step);

// Stops steps that feed one another from filling memory.
void check_growth(size_t original_bytes, size_t bytes);

// Spaces are written as `replacement`, and one is put in front.
struct Metaspace {
  enum class Prepend { Always, First, Never };

  explicit Metaspace(const Json& step);

  std::string replacement;
  Prepend prepend = Prepend::Always;
};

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
