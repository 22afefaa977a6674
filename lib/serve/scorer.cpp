#include "serve/scorer.h"

#include "data/split/order.h"
#include "engine/setup.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

// The plan's pass is sized for the longest prompt. Filling that with short rows would only keep others waiting longer.
constexpr int64_t kUsualPassTokens = 2048;

}  // namespace

Scorer::Scorer(const TrainedRun& run, const Placement& place, int64_t longest_prompt, BaseCache& bases)
    : classes_(run.config().classifies() ? run.classes() : Classes()),
      loaded_(run, Variant::Tuned, place, longest_prompt + longest_class(classes_), bases),
      runner_(loaded_.model(), *place.group, loaded_.plan(), [] { return false; }) {}

void Scorer::submit(Generator::Request request) {
  if (idle() || clients_.back().id != request.client) clients_.push_back({request.client});
  clients_.back().rows.push_back({std::move(request.prompt), {request.id}});
}

void Scorer::cancel_client(int64_t client) {
  clients_.remove_if([&](const Client& one) { return one.id == client; });
}

int64_t Scorer::waiting() const {
  int64_t rows = 0;
  for (const Client& client : clients_) rows += std::ssize(client.rows);
  return rows;
}

// About a pass of them, if a row's labels share its prompt.
Examples Scorer::next_examples(const Client& client) const {
  ExamplesBuilder examples;
  int64_t tokens = 0;
  for (const auto& [prompt, so_far] : client.rows) {
    if (tokens > 0 && tokens + std::ssize(prompt) > kUsualPassTokens) break;
    tokens += std::ssize(prompt);
    if (classes_.empty()) examples.add({prompt, prompt});
    auto label = std::next(classes_.begin(), std::ssize(so_far.scores));
    for (; label != classes_.end() && tokens <= loaded_.plan().pass_tokens(); ++label) {
      add_answered(prompt, label->second, examples);
      tokens += std::ssize(label->second);
    }
    if (label != classes_.end()) break;
  }
  return std::move(examples).finish();
}

std::vector<Scorer::Scored> Scorer::step() {
  // Only now, so that those who came during its last pass go first.
  if (clients_.front().id == last_client_) clients_.splice(clients_.end(), clients_, clients_.begin());
  Client& client = clients_.front();
  last_client_ = client.id;

  const Packer packer = packer_for(next_examples(client), loaded_.config(), loaded_.model().setup());
  const auto all = ascending(packer.examples().size());
  const auto fits = [&](int64_t last) {
    return packer.tokens(std::span(all).first(last + 1)) <= loaded_.plan().pass_tokens();
  };
  const std::span<const int64_t> chosen(all.begin(), std::ranges::partition_point(all, fits));
  computed_tokens_ += packer.tokens(chosen);

  std::vector<Scored> finished;
  const ValuesByExample values = runner_.score(packer, chosen, PassMode::evaluation()).value();
  for (const int64_t example : chosen) {
    Scored& row = client.rows.front().so_far;
    row.scores.push_back(classes_.empty() ? values.at(example).scalars.front()
                                          : total_of(values.at(example).log_probabilities));
    if (row.scores.size() < classes_.size()) continue;
    finished.push_back(std::move(row));
    client.rows.pop_front();
  }
  if (client.rows.empty()) clients_.pop_front();
  return finished;
}

}  // namespace finetune
