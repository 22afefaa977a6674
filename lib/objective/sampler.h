#pragma once

#include "generate/generator.h"
#include "objective/objective.h"

namespace finetune {

// Answers from the very weights that are being trained, under any backend. All ranks make the same calls.
class Sampler {
 public:
  struct Answers {
    std::vector<TokenIds> tokens;  // with their stop tokens. Empty if the model's output is not finite
    std::vector<int64_t> prompts_by_rank;
  };

  // Once the model is prepared. The rest is as for a Generator.
  Sampler(const ObjectiveSetup& setup, TokenIds stop_ids, const CacheSize& wanted);

  // Runs of `group` requests have one prompt, and go to one rank. Their ids count from 0. Nothing if a rank was
  // interrupted.
  std::optional<Answers> answer(std::vector<Generator::Request> requests, int64_t group);

 private:
  bool step(std::map<int64_t, TokenIds>& answers);

  PassRunner& runner_;
  bool pipelined_;
  Generator generator_;
};

}  // namespace finetune
