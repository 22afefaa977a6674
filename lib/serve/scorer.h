#pragma once

#include <deque>
#include <list>

#include "engine/pass_runner.h"
#include "generate/generator.h"
#include "run/loaded_model.h"

namespace finetune {

// Scores rows with a classifier or a reward model, a pass at a time. Clients take turns, and a pass has the rows of
// only one. All ranks make the same calls.
class Scorer {
 public:
  struct Scored {
    int64_t id;
    std::vector<double> scores;  // each label's log-likelihood, or the one reward
  };

  Scorer(const TrainedRun& run, const Placement& place, int64_t longest_prompt, BaseCache& bases);

  // Empty for a reward model.
  const Classes& classes() const { return classes_; }

  // A client's requests come together. Only their prompts count.
  void submit(Generator::Request request);
  // Gives the rows that the pass finished: one with many labels may take several. Only if it is not idle.
  std::vector<Scored> step();
  void cancel_client(int64_t client);

  bool idle() const { return clients_.empty(); }
  int64_t waiting() const;
  int64_t computed_tokens() const { return computed_tokens_; }

 private:
  struct Row {
    TokenIds prompt;
    Scored so_far;
  };
  struct Client {
    int64_t id;
    std::deque<Row> rows;
  };

  Examples next_examples(const Client& client) const;

  Classes classes_;
  LoadedModel loaded_;
  PassRunner runner_;
  std::list<Client> clients_;  // in the order of their turns
  int64_t last_client_ = -1;
  int64_t computed_tokens_ = 0;
};

}  // namespace finetune
