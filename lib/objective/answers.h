#pragma once

#include "generate/generator.h"
#include "objective/rewards.h"
#include "run/choices.h"
#include "score/answer_scores.h"

// Generated answers beside the expected ones, for `evaluate` and for the evaluations in training.
namespace finetune {

// One question of a row, with each model's answer.
struct Sample {
  struct Answer {
    std::string text;
    int64_t tokens = 0;
    bool cut_short = false;
  };

  int64_t row;                    // among the evaluated rows
  int64_t example;                // the row's first
  std::vector<std::string> keys;  // as in ScoredAnswers
  TokenIds prompt_ids;
  int64_t most_tokens;  // of a generated answer
  std::string prompt;
  std::optional<std::string> expected;  // nothing for a row that has no good answer
  OrderedJson cells;                    // only from add_cells
  std::map<Variant, Answer> answers;
  Pictures pictures;  // in the prompt

  std::string text_of(Variant variant) const { return answers.contains(variant) ? answers.at(variant).text : ""; }
};

enum class Turns { Last, All };

// The questions in these rows. The prompter must show the special tokens that are among the rows' labels.
std::vector<Sample> samples_of(const Examples& examples, const Prompter& prompter, Turns turns);

// Gives each sample its row's columns, which a reward command reads. `config` names the examples' data.
void add_cells(std::vector<Sample>& samples, const Examples& examples, const Config& config);

// Scores one model's answers, and with `rewards` adds the score `reward`. No value if rank 0 was interrupted.
std::optional<ScoredAnswers> score_samples(const std::vector<Sample>& samples, const Examples& examples,
                                           Variant variant, const Config& config, Rewards* rewards,
                                           const std::function<bool()>& interrupted);

// Runs the generator on the model in training until this rank's requests are answered. Returns all ranks' answers by
// id, with their stop tokens; or nothing if a rank was interrupted.
std::optional<std::vector<TokenIds>> generate_all(Generator& generator, MicroBatchRunner& runner);

}  // namespace finetune
