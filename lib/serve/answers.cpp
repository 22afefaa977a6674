#include "serve/answers.h"

#include "base/unicode.h"

namespace finetune {

Answers::Answers(Service& service, const ServedModel& model, const Prompter& prompter,
                 std::vector<Generator::Request> requests, std::vector<std::string> stop_strings)
    : prompter_(prompter),
      stop_strings_(std::move(stop_strings)),
      answers_(requests.size()),
      ticket_(service, model, std::move(requests)) {}

void Answers::advance() {
  for (const Service::Event& event : ticket_.take_events()) {
    if (!answers_[event.index].ended()) add(event);
  }
}

void Answers::add(const Service::Event& event) {
  using enum Generator::Status;
  if (event.status == NotFinite)
    throw Refusal(500, "the model's output is not finite. Serve it in bfloat16 or float32.");
  Answer& answer = answers_[event.index];
  if (event.status != Running) answer.finish_reason = event.status == Stopped ? "stop" : "length";
  if (!event.prediction.is_null()) {
    answer.prediction = event.prediction;
    answer.text = event.prediction.value("response", "");
    answer.settled = answer.text.size();
    return;
  }
  ++answer.generated;
  if (event.status != Stopped) answer.tokens.push_back(event.choice);
  TokenIds ids;
  for (const Choice& choice : answer.tokens) ids.push_back(choice.chosen.token);
  answer.text = prompter_.decode(ids);

  // The last character may be only half there, and the end may be the start of a stop string.
  const std::string_view whole =
      unicode::strip_right(answer.text, [](char32_t code) { return code == unicode::kReplacement; });
  size_t stop = std::string::npos;
  size_t held = 0;
  for (const std::string& marker : stop_strings_) {
    stop = std::min(stop, answer.text.find(marker, answer.settled));
    held = std::max(held, overlap_with(whole, marker));
  }
  answer.settled = std::max(answer.settled, whole.size() - held);
  if (stop != std::string::npos) {
    answer.text.resize(stop);
    answer.finish_reason = "stop";
    ticket_.cancel(event.index);
  }
  if (answer.ended()) answer.settled = answer.text.size();
}

size_t overlap_with(std::string_view text, std::string_view marker) {
  size_t length = std::min(text.size(), marker.size());
  while (!text.ends_with(marker.substr(0, length))) --length;
  return length;
}

Generator::Request make_request(const ServedModel& model, TokenIds prompt, std::optional<int64_t> max_tokens,
                                const Sampling& sampling, uint64_t seed) {
  const int64_t room = model.max_length() - std::ssize(prompt);
  if (prompt.empty()) throw Refusal(400, "the prompt has no tokens. Give it some text.", "prompt");
  if (room < max_tokens.value_or(1)) {
    throw Refusal(
        400,
        fmt::format("the prompt has {} tokens{}, and the maximum context length is {} (--max_length). Shorten it.",
                    prompt.size(), max_tokens ? fmt::format(" and the answer may have {}", *max_tokens) : "",
                    model.max_length()),
        {}, "context_length_exceeded");
  }
  return {0, std::move(prompt), max_tokens.value_or(model.config().generation.max_new_tokens.value_or(room)), sampling,
          seed};
}

Reply reply_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format) {
  return {"application/json", [answers, format = std::move(format)](const Reply::Write& write) {
            while (!answers->ended()) {
              if (!write({})) return;
              answers->advance();
            }
            write(dump_json(format()));
          }};
}

}  // namespace finetune
