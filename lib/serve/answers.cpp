#include "serve/answers.h"

#include <bit>

#include "base/strings.h"
#include "base/unicode.h"
#include "objective/evaluation.h"

namespace finetune {

void Detokeniser::add(int32_t token) {
  const TokenBytes own = tokenizer_->token_bytes(token);
  if (own.bytes.empty()) return;
  waiting_.push_back(token);
  bytes_ += own.bytes;
  in_fallback_ = own.is_fallback;
}

// A character's first byte has as many leading ones as the character has bytes.
bool Detokeniser::ends_whole() const {
  constexpr int64_t kLongestUnfinished = 3;
  for (int64_t count = 1; count <= std::min(kLongestUnfinished, std::ssize(bytes_)); ++count) {
    const char byte = bytes_[bytes_.size() - count];
    if (starts_character(byte)) return std::countl_one(static_cast<uint8_t>(byte)) <= count;
  }
  return true;
}

std::string Detokeniser::take() {
  if (waiting_.empty()) return {};
  const auto decode = [&](const std::vector<int32_t>& ids) {
    return unicode::repaired(tokenizer_->decode(ids, /*skip_special=*/false));
  };
  const std::string start = decode(before_);
  before_.insert(before_.end(), waiting_.begin(), waiting_.end());
  const std::string both = decode(before_);
  before_ = std::exchange(waiting_, {});
  bytes_.clear();
  // A broken byte may spoil the text of earlier bytes.
  return both.starts_with(start) ? both.substr(start.size()) : decode(before_);
}

Answers::Answers(Service& service, const ServedModel& model, const Prompter& prompter,
                 std::vector<Generator::Request> requests, TextRules rules)
    : model_(model),
      prompter_(prompter),
      rules_(std::move(rules)),
      answers_(requests.size()),
      detokenisers_(detokenisers_for(requests)),
      ticket_(service, model, std::move(requests), rules_.format) {
  while (readers_.size() < answers_.size())
    readers_.push_back(rules_.continues_prompt ? std::make_unique<AnswerReader>() : prompter.answer_reader());
}

bool Answers::shows(int32_t token) const {
  return !prompter_.tokenizer().is_special(token) || prompter_.shows(token) || rules_.also_shown.contains(token);
}

std::vector<Detokeniser> Answers::detokenisers_for(const std::vector<Generator::Request>& requests) const {
  std::vector<Detokeniser> detokenisers;
  for (const Generator::Request& request : requests) {
    TokenIds before;
    if (rules_.continues_prompt)
      std::ranges::copy_if(request.prompt, std::back_inserter(before), [&](int32_t token) { return shows(token); });
    detokenisers.emplace_back(prompter_.tokenizer(), std::move(before));
  }
  return detokenisers;
}

void Answers::advance() {
  for (Service::Event& event : ticket_.take_events()) {
    if (!answers_[event.id].ended()) add(std::move(event));
  }
}

void Answers::add(Service::Event event) {
  using enum Generator::Status;
  if (event.status == NotFinite)
    throw Refusal(500, "the model's output is not finite. Serve the model in bfloat16 or float32.");
  if (event.status == Stuck) throw Refusal(400, kStuckAnswer);
  Answer& answer = answers_[event.id];
  if (event.status != Running) answer.finish_reason = event.status == Stopped ? "stop" : "length";
  answer.scores = std::move(event.scores);
  if (model_.kind() == ServedModel::Kind::Classifier) {
    answer.text =
        std::next(model_.classes().begin(), std::ranges::max_element(answer.scores) - answer.scores.begin())->first;
    answer.settled = answer.text.size();
    answer.scores = class_probabilities(std::move(answer.scores));
  }
  if (model_.kind() != ServedModel::Kind::Generator) return;

  ++answer.generated;
  Detokeniser& detokeniser = detokenisers_[event.id];
  const auto show = [&](const TokenIds& tokens) {
    for (const int32_t token : tokens) {
      if (shows(token)) detokeniser.add(token);
    }
  };
  if (event.status != Stopped) {
    show(readers_[event.id]->add(event.choice.chosen.token));
    answer.tokens.push_back(std::move(event.choice));
  }
  if (answer.ended()) show(readers_[event.id]->finish());
  const auto may_end = [&](const std::string& stop) { return detokeniser.may_end_with(stop); };
  if (answer.ended() || detokeniser.is_settled() || std::ranges::any_of(rules_.stop_strings, may_end))
    add_text(answer, detokeniser.take());
  if (answer.ended() && event.status == Running) ticket_.cancel(event.id);
}

// Text that may start a stop string is never settled, so only the unsettled text is searched.
void Answers::add_text(Answer& answer, std::string_view text) const {
  answer.text += text;
  const std::string_view open = std::string_view(answer.text).substr(answer.settled);
  size_t stop = std::string::npos;
  size_t held = 0;
  for (const std::string& marker : rules_.stop_strings) {
    stop = std::min(stop, open.find(marker));
    held = std::max(held, overlap_with(open, marker));
  }
  if (stop != std::string::npos) {
    answer.text.resize(answer.settled + stop);
    answer.finish_reason = "stop";
  }
  answer.settled = answer.text.size() - (answer.ended() ? 0 : held);
}

size_t overlap_with(std::string_view text, std::string_view marker) {
  size_t length = std::min(text.size(), marker.size());
  while (!text.ends_with(marker.substr(0, length))) --length;
  return length;
}

HttpResponse respond_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format) {
  return {.content_type = "application/json", .stream = [answers, format = std::move(format)] {
            answers->advance();
            return answers->ended() ? BodyPiece{dump_json(format()), BodyPiece::Then::End} : BodyPiece();
          }};
}

}  // namespace finetune
