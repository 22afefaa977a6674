#include "objective/sampler.h"

namespace finetune {

Sampler::Sampler(const ObjectiveSetup& setup, TokenIds stop_ids, const CacheSize& wanted)
    : runner_(setup.runner),
      pipelined_(setup.borrowed.plan.stages.size() > 1),
      generator_(setup.borrowed, std::move(stop_ids), wanted) {}

// False once this rank is to stop. Stages and shards wait for one another in every pass, and so stop together.
bool Sampler::step(std::map<int64_t, TokenIds>& answers) {
  Model& model = runner_.model();
  const std::string own = runner_.interrupted() ? "interrupted" : generator_.idle() ? "idle" : "busy";
  const bool in_step = pipelined_ || model.setup().shards > 1;
  const std::vector<std::string> states = in_step ? runner_.group().all_gather_text(own) : std::vector{own};
  if (std::ranges::count(states, "interrupted") > 0 || std::ranges::count(states, "busy") == 0) return false;
  if (generator_.idle()) {
    model.idle(ops::Direction::Forward);
  } else {
    for (const auto& [id, choice, status] : generator_.step()) answers[id].push_back(choice.chosen.token);
  }
  return true;
}

std::optional<Sampler::Answers> Sampler::answer(std::vector<Generator::Request> requests, int64_t group) {
  Group& ranks = runner_.group();
  Answers result{std::vector<TokenIds>(requests.size()), std::vector<int64_t>(ranks.size())};
  for (Generator::Request& request : requests) {
    const int64_t rank = pipelined_ ? 0 : request.id / group % ranks.size();
    result.prompts_by_rank[rank] += request.id % group == 0 ? 1 : 0;
    if (pipelined_ || rank == ranks.rank()) generator_.submit(std::move(request));
  }
  runner_.model().refresh_embeddings();
  std::map<int64_t, TokenIds> own;
  while (step(own)) {
  }

  for (const std::string& message : ranks.all_gather_text(runner_.interrupted() ? "" : Json(own).dump())) {
    if (message.empty()) return std::nullopt;
    for (auto& [id, tokens] : Json::parse(message).get<std::map<int64_t, TokenIds>>())
      result.tokens[id] = std::move(tokens);
  }
  if (std::ranges::any_of(result.tokens, [](const TokenIds& tokens) { return tokens.back() < 0; }))
    result.tokens.clear();
  return result;
}

}  // namespace finetune
