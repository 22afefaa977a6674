#pragma once

#include "serve/detokeniser.h"
#include "serve/service.h"

namespace finetune {

// One answer's text, as its tokens come.
struct Answer {
  std::vector<Choice> tokens;  // without a stop token
  int64_t generated = 0;       // with it
  std::string text;            // up to any stop string
  size_t settled = 0;          // the bytes that no later token can change
  std::string finish_reason;   // `stop` or `length`, once it has ended
  std::vector<double> scores;  // a classifier's probabilities, or a reward model's one score

  bool ended() const { return !finish_reason.empty(); }
};

// How tokens become an answer's text.
struct TextRules {
  std::vector<std::string> stop_strings;
  bool continues_prompt = false;  // else it is a text of its own, whose leading space a tokenizer may drop
  std::set<int32_t> also_shown;   // special tokens, beside the prompter's
};

// The answers to one client's requests.
class Answers {
 public:
  Answers(Service& service, const ServedModel& model, const Prompter& prompter,
          std::vector<Generator::Request> requests, TextRules rules = {});

  const std::vector<Answer>& all() const { return answers_; }
  bool ended() const { return std::ranges::all_of(answers_, &Answer::ended); }
  // Takes in what has come, after a short wait if nothing has.
  void advance();

 private:
  bool shows(int32_t token) const;
  std::vector<Detokeniser> detokenisers_for(const std::vector<Generator::Request>& requests) const;
  void add(Service::Event event);
  void add_text(Answer& answer, std::string_view text) const;

  const ServedModel& model_;
  const Prompter& prompter_;
  TextRules rules_;
  std::vector<Answer> answers_;
  std::vector<Detokeniser> detokenisers_;
  Service::Ticket ticket_;
};

// How much of the text's end could be the start of `marker`.
size_t overlap_with(std::string_view text, std::string_view marker);

// Sends what `format` gives, once all the answers have ended.
HttpResponse respond_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format);

}  // namespace finetune
