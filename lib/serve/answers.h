#pragma once

#include "base/json.h"
#include "serve/service.h"
#include "text/answer_reader.h"
#include "text/tool_calls.h"

namespace finetune {

inline bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

// Turns tokens into text as they come, in linear time. Each piece is decoded together with the previous piece, so the
// pieces join into what decoding all the tokens at once would give.
class Detokeniser {
 public:
  // The text continues the text of the tokens `before`.
  Detokeniser(const Tokenizer& tokenizer, std::vector<int32_t> before)
      : tokenizer_(&tokenizer), before_(std::move(before)) {}

  void add(int32_t token);
  // Whether no later token can change the text of the waiting tokens.
  bool is_settled() const { return !in_fallback_ && ends_whole(); }
  // Whether the waiting tokens could complete `text`.
  bool may_end_with(std::string_view text) const { return bytes_.ends_with(text.back()) && ends_whole(); }
  // Takes the text of the waiting tokens, with U+FFFD for broken characters.
  std::string take();

 private:
  bool ends_whole() const;

  const Tokenizer* tokenizer_;
  std::vector<int32_t> before_;
  std::vector<int32_t> waiting_;
  std::string bytes_;  // of the waiting tokens
  bool in_fallback_ = false;
};

// One answer's text, as its tokens come.
struct Answer {
  std::vector<Choice> tokens;  // without a stop token
  int64_t generated = 0;       // tokens, with the stop token
  std::string text;            // up to any stop string
  size_t settled = 0;          // the bytes that no later token can change
  std::string finish_reason;   // `stop` or `length`, once the answer has ended
  std::vector<double> scores;  // a classifier's probabilities, or a reward model's one score

  bool ended() const { return !finish_reason.empty(); }
};

// How tokens become an answer's text.
struct TextRules {
  std::vector<std::string> stop_strings;
  bool continues_prompt = false;  // else the answer is a text of its own, whose leading space a tokenizer may drop
  std::set<int32_t> also_shown;   // special tokens, beside the prompter's
  HeldFormat format;
};

// The answers to one client's requests.
class Answers {
 public:
  Answers(Service& service, const ServedModel& model, const Prompter& prompter,
          std::vector<Generator::Request> requests, TextRules rules = {});

  const std::vector<Answer>& all() const { return answers_; }
  bool ended() const { return std::ranges::all_of(answers_, &Answer::ended); }
  // Adds the tokens that have been generated, after a short wait if there are none.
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
  std::vector<std::unique_ptr<AnswerReader>> readers_;
  Service::Ticket ticket_;
};

// How much of the text's end could be the start of `marker`.
size_t overlap_with(std::string_view text, std::string_view marker);

// Sends what `format` gives, once all the answers have ended.
HttpResponse respond_at_the_end(const std::shared_ptr<Answers>& answers, std::function<OrderedJson()> format);

constexpr size_t kMostColumns = 1000;  // or fields of a form
constexpr const char* kEventStream = "text/event-stream";

// The body of a request to /v1/chat/completions or /v1/completions.
struct OpenAiRequest {
  // A parameter that is wrong, or that cannot be honoured, is a Refusal.
  OpenAiRequest(const Service& service, const OrderedJson& body, bool chat);

  bool chat;
  const ServedModel* model = nullptr;
  std::vector<Generator::Request> requests;  // `n` for each prompt
  int64_t prompt_tokens = 0;
  TextRules text_rules;
  bool streams = false;
  bool streams_usage = false;
  std::optional<int64_t> alternatives;  // for each token, if log-probabilities are asked for
  OrderedJson tools;                    // a list, or empty
  bool one_call_only = false;
  bool starts_in_reasoning = false;  // the chat template has opened the reasoning block

  const Prompter& prompter() const { return chat ? model->chat_prompter() : model->prompter(); }
};

// The grammar that these two parameters ask for, or null for free answers. Also notes the format in the request's
// text_rules. A format that cannot be enforced is a Refusal.
Grammar hold_to_format(OpenAiRequest& request, const OrderedJson& response_format, const OrderedJson& tool_choice);

// An unknown name is a Refusal.
const ServedModel& find_model(const Service& service, const std::string& name);

// OpenAI's routes. `complete`, like Ludwig's routes, checks the request, takes a place in the queue, and returns a
// response whose body is made while it is sent.
HttpResponse complete(Service& service, const OrderedJson& body, bool chat);
std::string server_sent_event(std::string_view data);
OrderedJson describe_model(const ServedModel& model);
OrderedJson describe_refusal(const Refusal& refusal);

// Ludwig's routes. `fields` are a form's or a JSON object's.
HttpResponse predict_row(Service& service, const ServedModel& model, const OrderedJson& fields);
HttpResponse predict_table(Service& service, const ServedModel& model, const OrderedJson& fields);

}  // namespace finetune
