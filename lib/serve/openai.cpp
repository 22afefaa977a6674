#include <random>

#include "base/unicode.h"
#include "serve/answers.h"

namespace finetune {
namespace {

std::string random_id(std::string_view prefix) {
  std::random_device bits;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, bits(), bits(), bits());
}

// One response, whole or as a stream of chunks.
class Completion {
 public:
  Completion(Service& service, OpenAiRequest request)
      : request_(std::move(request)),
        answers_(std::make_shared<Answers>(service, *request_.model, request_.prompter(), std::move(request_.requests),
                                           request_.text_rules)),
        sent_(answers_->all().size(), Sent{ContentWatch(request_.starts_in_reasoning)}) {}

  const std::shared_ptr<Answers>& answers() const { return answers_; }

  OrderedJson whole() {
    OrderedJson choices = OrderedJson::array();
    for (size_t index = 0; index < sent_.size(); ++index) choices.push_back(news_of(index));
    OrderedJson response = envelope(choices);
    response["usage"] = usage();
    return response;
  }

  BodyPiece next_chunks() {
    if (!std::exchange(opened_, true)) return {opening_chunks()};
    answers_->advance();
    std::string chunks;
    for (size_t index = 0; index < sent_.size(); ++index) {
      if (const OrderedJson choice = news_of(index); !choice.is_null()) chunks += chunk_of(choice);
    }
    if (!answers_->ended()) return {chunks};
    if (request_.streams_usage) {
      OrderedJson last = envelope(OrderedJson::array());
      last["usage"] = usage();
      chunks += server_sent_event(dump_json(last));
    }
    return {chunks + server_sent_event("[DONE]"), BodyPiece::Then::End};
  }

 private:
  struct Sent {
    ContentWatch content;
    size_t bytes = 0;
    size_t tokens = 0;
    size_t characters = 0;  // of the tokens sent
    bool end = false;
  };

  std::string chunk_of(const OrderedJson& choice) const {
    return server_sent_event(dump_json(envelope(OrderedJson::array({choice}))));
  }

  // Clients add a choice to their list when they first see its index, so all choices are opened in order. A single text
  // completion needs no opening.
  std::string opening_chunks() {
    std::string chunks;
    for (size_t index = 0; index < sent_.size() && (request_.chat || sent_.size() > 1); ++index) {
      OrderedJson choice = choice_of(index, "", {});
      // An answer that is only calls has no content, not even an empty one.
      if (request_.chat)
        choice["delta"] = {{"role", "assistant"}, {"content", request_.tools.empty() ? "" : OrderedJson()}};
      chunks += chunk_of(choice);
    }
    return chunks;
  }

  OrderedJson envelope(const OrderedJson& choices) const {
    const char* of_chat = request_.streams ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id_},
            {"object", request_.chat ? of_chat : "text_completion"},
            {"created", created_},
            {"model", request_.model->name()},
            {"choices", choices}};
  }

  OrderedJson usage() const {
    int64_t generated = 0;
    for (const Answer& answer : answers_->all()) generated += answer.generated;
    return {{"prompt_tokens", request_.prompt_tokens},
            {"completion_tokens", generated},
            {"total_tokens", request_.prompt_tokens + generated}};
  }

  // What one answer has gained since the last call, as a choice. Null if the answer has not changed.
  OrderedJson news_of(size_t index) {
    const Answer& answer = answers_->all()[index];
    Sent& sent = sent_[index];
    if (sent.end) return nullptr;
    sent.end = answer.ended();
    std::string_view content = std::string_view(answer.text).substr(0, answer.settled);
    ParsedAnswer parsed;
    if (!request_.tools.empty() && answer.ended()) {
      parsed = parse_tool_calls(content, request_.starts_in_reasoning, request_.tools);
      content = parsed.content;
    } else if (!request_.tools.empty()) {
      content = content.substr(0, sent.content.sure_bytes(content));
    }
    const std::string_view text = content.substr(std::min(sent.bytes, content.size()));
    sent.bytes += text.size();
    return text.empty() && !answer.ended() ? OrderedJson() : choice_of(index, text, parsed.calls);
  }

  OrderedJson choice_of(size_t index, std::string_view text, const std::vector<ToolCall>& calls) {
    const Answer& answer = answers_->all()[index];
    OrderedJson choice = {{"index", index}};
    if (request_.chat) {
      choice[request_.streams ? "delta" : "message"] = message_of(text, calls);
    } else {
      choice["text"] = text;
    }
    choice["logprobs"] = request_.alternatives ? log_probabilities(answer, sent_[index]) : OrderedJson();
    choice["finish_reason"] = nullptr;
    if (answer.ended()) choice["finish_reason"] = calls.empty() ? answer.finish_reason : "tool_calls";
    return choice;
  }

  OrderedJson message_of(std::string_view text, const std::vector<ToolCall>& calls) const {
    OrderedJson message;
    if (!request_.streams) message["role"] = "assistant";
    message["content"] = text.empty() && !calls.empty() ? OrderedJson() : OrderedJson(text);
    for (size_t i = 0; i < calls.size() && (i == 0 || !request_.one_call_only); ++i) {
      OrderedJson call = {{"id", random_id("call_")},
                          {"type", "function"},
                          {"function", {{"name", calls[i].name}, {"arguments", calls[i].arguments}}}};
      if (request_.streams) call["index"] = i;
      message["tool_calls"].push_back(call);
    }
    return message;
  }

  std::string token_text(int32_t token) const { return request_.prompter().tokenizer().token_bytes(token).bytes; }

  OrderedJson log_probabilities(const Answer& answer, Sent& sent) const {
    const auto entry_of = [&](const TokenChance& chance) {
      const std::string text = token_text(chance.token);
      return OrderedJson{{"token", unicode::repaired(text)},
                         {"logprob", std::max(chance.log_probability, -9999.0F)},
                         {"bytes", std::vector<uint8_t>(text.begin(), text.end())}};
    };
    OrderedJson all;
    for (const char* key : request_.chat ? std::vector{"content"}
                                         : std::vector{"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      all[key] = OrderedJson::array();
    for (; sent.tokens < answer.tokens.size(); ++sent.tokens) {
      const Choice& choice = answer.tokens[sent.tokens];
      OrderedJson entry = entry_of(choice.chosen);
      OrderedJson others = request_.chat ? OrderedJson::array() : OrderedJson::object();
      for (int64_t i = 0; i < std::min(request_.alternatives.value(), std::ssize(choice.alternatives)); ++i) {
        const OrderedJson other = entry_of(choice.alternatives[i]);
        if (request_.chat) {
          others.push_back(other);
        } else if (const std::string token = other["token"]; !others.contains(token)) {
          others[token] = other["logprob"];
        }
      }
      if (request_.chat) {
        entry["top_logprobs"] = others;
        all["content"].push_back(entry);
        continue;
      }
      all["tokens"].push_back(entry["token"]);
      all["token_logprobs"].push_back(entry["logprob"]);
      all["top_logprobs"].push_back(others);
      all["text_offset"].push_back(sent.characters);
      sent.characters += std::ranges::count_if(token_text(choice.chosen.token), starts_character);
    }
    return all;
  }

  OpenAiRequest request_;
  std::shared_ptr<Answers> answers_;
  std::vector<Sent> sent_;
  bool opened_ = false;
  std::string id_ = random_id(request_.chat ? "chatcmpl-" : "cmpl-");
  std::time_t created_ = std::time(nullptr);
};

}  // namespace

std::string server_sent_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

HttpResponse complete(Service& service, const OrderedJson& body, bool chat) {
  OpenAiRequest request(service, body, chat);
  const bool streams = request.streams;
  const auto completion = std::make_shared<Completion>(service, std::move(request));
  if (!streams) return respond_at_the_end(completion->answers(), [completion] { return completion->whole(); });
  return {.content_type = kEventStream, .stream = [completion] { return completion->next_chunks(); }};
}

OrderedJson describe_model(const ServedModel& model) {
  static const std::time_t started = std::time(nullptr);
  return {{"id", model.name()},
          {"object", "model"},
          {"created", started},
          {"owned_by", "finetune"},
          {"max_model_len", model.max_length()}};
}

OrderedJson describe_refusal(const Refusal& refusal) {
  const auto or_null = [](const std::string& text) { return text.empty() ? OrderedJson() : OrderedJson(text); };
  const char* of_client = refusal.status == 429 ? "rate_limit_error" : "invalid_request_error";
  return {{"error",
           {{"message", refusal.what()},
            {"type", refusal.status < 500 ? of_client : "server_error"},
            {"param", or_null(refusal.parameter)},
            {"code", or_null(refusal.code)}}}};
}

}  // namespace finetune
