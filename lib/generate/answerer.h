#pragma once

#include "generate/generator.h"
#include "run/loaded_model.h"

namespace finetune {

struct GenerationRequest {
  int64_t longest_prompt;
  int64_t batch_size;                     // the most rows at once; memory may allow fewer
  std::optional<int64_t> longest_answer;  // the caller has no use for more tokens
  Grammar grammar;                        // that every answer is held to, if any
};

// Loads a run's model, and answers lists of prompts. All ranks make the same calls.
class Answerer {
 public:
  // Called as each row's answer grows, and last with the status Stopped or OutOfRoom.
  using Listener = std::function<void(int64_t row, std::span<const int32_t> answer, Generator::Status status)>;

  Answerer(const TrainedRun& run, Variant variant, const Placement& place, const Prompter& prompter,
           const GenerationRequest& request, BaseCache& bases);

  // The rows are numbered from `first_row`. `bounds` may give each row its own most tokens. Logs how many answers ran
  // out of room before their stop token.
  void run(std::span<const TokenIds> prompts, int64_t first_row, const Listener& listen,
           std::span<const int64_t> bounds = {});

 private:
  int64_t max_new_tokens_;
  int64_t capacity_;
  Grammar grammar_;
  LoadedModel loaded_;
  Generator generator_;
};

}  // namespace finetune
