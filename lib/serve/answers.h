#pragma once

#include "serve/service.h"

namespace finetune {

// One answer's text, as its tokens come.
struct Answer {
  std::vector<Choice> tokens;  // without a stop token
  int64_t generated = 0;       // with it
  std::string text;            // up to any stop string
  size_t settled = 0;          // the bytes that no later token can change
  std::string finish_reason;   // `stop` or `length`, once it has ended
  Json prediction;             // as in Service::Event

  bool ended() const { return !finish_reason.empty(); }
};

// The answers to one client's requests.
class Answers {
 public:
  Answers(Service& service, const ServedModel& model, const Prompter& prompter,
          std::vector<Generator::Request> requests, std::vector<std::string> stop_strings = {});

  const std::vector<Answer>& all() const { return answers_; }
  bool ended() const { return std::ranges::all_of(answers_, &Answer::ended); }
  // Takes in what has come, after a short wait if nothing has.
  void advance();

 private:
  void add(const Service::Event& event);

  const Prompter& prompter_;
  std::vector<std::string> stop_strings_;
  std::vector<Answer> answers_;
  Service::Ticket ticket_;
};

// How much of the text's end could be the start of `marker`.
size_t overlap_with(std::string_view text, std::string_view marker);

// For a prompt, which is refused if it leaves no room. Without `max_tokens`, it gets the run's, or all the room.
Generator::Request make_request(const ServedModel& model, TokenIds prompt, std::optional<int64_t> max_tokens,
                                const Sampling& sampling, uint64_t seed);

// A response's body. `write` gives false once the client has gone, and with no text only asks whether it has.
struct Reply {
  using Write = std::function<bool(std::string_view)>;

  std::string content_type;
  std::function<void(const Write&)> send;
};

// Sends what `format` gives, once all the answers have ended.
Reply reply_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format);

}  // namespace finetune
