#include "generate/answerer.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/random.h"

namespace finetune {
namespace {

// Ludwig's default, with a cap that keeps a long context from taking all the memory.
int64_t resolve_max_new_tokens(const Config& config, int64_t context, std::optional<int64_t> longest_answer) {
  const std::optional<int64_t> given = config.generation.max_new_tokens;
  if (given || longest_answer) return std::min(given.value_or(INT64_MAX), longest_answer.value_or(INT64_MAX));
  auto cap = config.output_feature ? config.output_feature->max_sequence_length : std::nullopt;
  if (!cap) cap = config.preprocessing.global_max_sequence_length;
  return cap ? std::max<int64_t>(*cap, 32) : std::min<int64_t>(context / 2, 4096);
}

int64_t longest_micro_batch(const TrainedRun& run, const GenerationRequest& request, int64_t capacity) {
  const Architecture model = read_architecture(run.base(Variant::Tuned), run.config().model_parameters);
  return std::max({request.longest_prompt, Generator::refill_length(model, capacity), request.batch_size});
}

}  // namespace

Answerer::Answerer(const TrainedRun& run, Variant variant, const Placement& place, const Prompter& prompter,
                   const GenerationRequest& request, BaseCache& bases)
    : max_new_tokens_(resolve_max_new_tokens(run.config(), prompter.context(), request.longest_answer)),
      capacity_(
          std::max(std::min(request.longest_prompt + max_new_tokens_, prompter.context()), request.longest_prompt + 1)),
      grammar_(request.grammar),
      loaded_(run, variant, place, longest_micro_batch(run, request, capacity_), bases,
              {{request.batch_size, capacity_, request.batch_size * capacity_}}),
      generator_({loaded_.model(), loaded_.plan(), place, loaded_.config().trainer.deterministic}, prompter.stop_ids(),
                 {request.batch_size, capacity_}) {}

void Answerer::run(std::span<const TokenIds> prompts, int64_t first_row, const Listener& listen,
                   std::span<const int64_t> bounds) {
  const Config& config = loaded_.config();
  for (int64_t row = first_row; row < first_row + std::ssize(prompts); ++row) {
    generator_.submit({.id = row,
                       .prompt = prompts[row - first_row],
                       .max_new_tokens = bounds.empty() ? max_new_tokens_ : bounds[row - first_row],
                       .sampling = Sampling::of(config.generation),
                       .seed = kernels::hash_combine(config.random_seed, row),
                       .grammar = grammar_});
  }
  std::vector<TokenIds> answers(prompts.size());
  int64_t cut_short = 0;
  while (!generator_.idle()) {
    for (const auto& [row, choice, status] : generator_.step()) {
      if (status == Generator::Status::NotFinite) {
        throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
      }
      if (status == Generator::Status::Stuck) throw ConfigError("--schema: in row {}, {}", row, kStuckAnswer);
      TokenIds& answer = answers[row - first_row];
      if (status != Generator::Status::Stopped) answer.push_back(choice.chosen.token);
      cut_short += status == Generator::Status::OutOfRoom ? 1 : 0;
      listen(row, answer, status);
    }
  }
  if (cut_short == 0) return;
  log::write(
      grammar_ ? log::Level::Warning : log::Level::Note,
      fmt::format("{} of {} answers did not end within generation.max_new_tokens ({}) or the context{}.", cut_short,
                  prompts.size(),
                  bounds.empty() ? std::to_string(max_new_tokens_) : "by default, twice the expected answer and 64",
                  grammar_ ? ", and so may not obey the schema" : ""));
}

}  // namespace finetune
