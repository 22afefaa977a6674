#pragma once

#include "data/encode/prompts.h"
#include "generate/stepper.h"
#include "run/loaded_model.h"

namespace finetune {

struct GenerationRequest {
  int64_t longest_prompt;
  int64_t batch_size;                     // the most rows at once; memory may allow fewer
  std::optional<int64_t> longest_answer;  // that is of use
};

// Answers prompts with a key-value cache. A row that ends gives its place to the next, so the batch stays full.
// An answer depends on the seed and its row's number, not on the other rows. All ranks make the same calls.
class Generator {
 public:
  // Called as each row's answer grows, and last with `done`.
  using Listener = std::function<void(int64_t row, std::span<const int32_t> answer, bool done)>;

  Generator(const TrainedRun& run, Variant variant, const Placement& place, const Prompter& prompter,
            const GenerationRequest& request, BaseCache& bases);

  // The rows are numbered from `first_row`. `bounds` may give each a length at which its answer ends. Warns of answers
  // that were cut short before that.
  void run(std::span<const TokenIds> prompts, int64_t first_row, const Listener& listen,
           std::span<const int64_t> bounds = {});

 private:
  struct Sequence {
    int64_t row;
    TokenIds ids;
    int64_t prompt_length;
    bool cached = false;  // all its tokens but the last are
  };

  int64_t count_slots(int64_t wanted);
  std::vector<int64_t> next_slots() const;
  TokenIds step(std::span<const int64_t> slots);

  int64_t max_new_tokens_;
  int64_t capacity_;  // of one slot in the cache, in tokens
  int64_t refill_length_;
  TokenIds stop_ids_;
  LoadedModel loaded_;
  std::vector<std::optional<Sequence>> slots_;
  Stepper stepper_;
};

}  // namespace finetune
