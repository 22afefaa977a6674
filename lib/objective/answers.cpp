#include "objective/answers.h"

#include "data/identity.h"
#include "data/lists.h"
#include "data/records.h"

namespace finetune {
namespace {

// One rank's answers, by request id.
struct RankAnswers {
  bool interrupted;
  std::map<int64_t, TokenIds> tokens;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankAnswers, interrupted, tokens)

// A base model may never stop. This leaves a right answer room for other spacing and other words.
int64_t room_for(const TokenIds& expected) { return (2 * std::ssize(expected)) + 64; }

}  // namespace

std::vector<Sample> samples_of(const Examples& examples, const Prompter& prompter, Turns turns) {
  const Config& config = prompter.recipe().config();
  const TokenIds stop_ids = prompter.stop_ids();
  std::map<uint64_t, int64_t> seen;  // tells apart a row's turns, and equal rows
  std::vector<Sample> samples;
  const RowList firsts = examples.rows();
  for (int64_t row = 0; row < std::ssize(firsts); ++row) {
    const Example example = examples[firsts[row]];
    const Tag tag = examples.tag(firsts[row]);
    for (auto& [prompt, answer] : turns == Turns::All ? questions_of(example) : std::vector{question_of(example)}) {
      if (!answer.empty() && std::ranges::count(stop_ids, answer.back()) > 0) answer.pop_back();
      Sample& sample =
          samples.emplace_back(Sample{.row = row,
                                      .example = firsts[row],
                                      .most_tokens = config.generation.max_new_tokens.value_or(room_for(answer)),
                                      .prompt = prompter.decode(prompt)});
      sample.pictures = prompter.recipe().pictures().among(prompt);
      sample.prompt_ids = std::move(prompt);
      if (tag.role != Role::Undesirable) sample.expected = prompter.decode_answer(answer);
      if (config.trainer.samples_answers()) sample.expected = PromptRow::of(examples, row).target;
      RowHash content = RowHash().add(sample.prompt).add(sample.expected.value_or(""));
      for (const auto& picture : sample.pictures) content.add(picture->digest);
      for (const uint64_t hash : {tag.row_hash, content.value()})
        sample.keys.push_back(fmt::format("{:x}-{}", hash, seen[hash]++));
    }
  }
  return samples;
}

void add_cells(std::vector<Sample>& samples, const Examples& examples, const Config& config) {
  if (!config.trainer.reinforcement.command.command || config.trainer.samples_answers()) return;
  Records records =
      records_of(config, examples, transformed(samples, [](const Sample& sample) { return sample.example; }));
  for (size_t i = 0; i < samples.size(); ++i) samples[i].cells = std::move(records.rows[i]);
}

std::optional<ScoredAnswers> score_samples(const std::vector<Sample>& samples, const Examples& examples,
                                           Variant variant, const Config& config, Rewards* rewards,
                                           const std::function<bool()>& interrupted) {
  ScoredAnswers scored;
  std::vector<Response> responses;
  for (const Sample& sample : samples) {
    const auto& [text, tokens, cut_short] = sample.answers.at(variant);
    scored.answers.push_back(
        {sample.row, sample.keys, sample.expected ? score_answer(*sample.expected, text) : NamedScores()});
    if (rewards == nullptr) continue;
    const bool stored = config.trainer.samples_answers();
    responses.push_back(
        {stored ? PromptRow::of(examples, sample.example) : PromptRow{sample.cells}, sample.prompt, text, tokens});
  }
  if (rewards == nullptr) return scored;
  const std::optional<std::vector<double>> values = rewards->score(responses, interrupted);
  if (!values) return std::nullopt;
  if (std::ranges::all_of(*values, [](double value) { return std::isnan(value); })) {
    throw ObjectiveError(
        ExitCode::BadInput,
        "the reward command abstained on every answer, so there is no reward. Give rows that the command can score.");
  }
  for (size_t i = 0; i < samples.size(); ++i)
    if (!std::isnan((*values)[i])) scored.answers[i].scores["reward"] = (*values)[i];
  return scored;
}

std::optional<std::vector<TokenIds>> generate_all(Generator& generator, MicroBatchRunner& runner) {
  // Pipeline stages and shards wait for one another in every forward pass, and so must stop together.
  const bool lockstep = runner.mesh().replica_ranks() > 1;
  enum class State { Busy, Idle, Interrupted };
  runner.model().refresh_embeddings();
  std::map<int64_t, TokenIds> own;
  while (true) {
    const State state = runner.interrupted() ? State::Interrupted : generator.idle() ? State::Idle : State::Busy;
    const std::vector<State> states = lockstep ? runner.replica().gather(state) : std::vector{state};
    if (std::ranges::count(states, State::Interrupted) > 0 || std::ranges::count(states, State::Busy) == 0) break;
    if (generator.idle()) {
      runner.model().idle(ops::Direction::Forward);
    } else {
      for (const auto& [id, choice, status] : generator.step()) own[id].push_back(choice.chosen.token);
    }
  }
  std::vector<TokenIds> all;
  for (RankAnswers& answers : runner.group().gather(RankAnswers{runner.interrupted(), std::move(own)})) {
    if (answers.interrupted) return std::nullopt;
    for (auto& [id, tokens] : answers.tokens) {
      all.resize(std::max<size_t>(all.size(), id + 1));
      all[id] = std::move(tokens);
    }
  }
  return all;
}

}  // namespace finetune
