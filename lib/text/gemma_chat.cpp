#include "text/gemma_chat.h"

#include "base/json.h"
#include "base/unicode.h"

namespace finetune::gemma_chat {
namespace {

std::string json_string(std::string_view text) { return dump_json(Json(unicode::repaired(std::string(text)))); }

// The arguments are JSON, except that keys are bare, texts lie between two kQuote, and null may be Python's None.
std::string arguments_as_json(std::string_view rest) {
  std::string json;
  while (!rest.empty()) {
    if (rest.starts_with(kQuote)) {
      const size_t end = std::min(rest.find(kQuote, kQuote.size()), rest.size());
      json += json_string(Span{kQuote.size(), end}.of(rest));
      rest.remove_prefix(std::min(end + kQuote.size(), rest.size()));
      continue;
    }
    const std::string_view word = rest.substr(0, rest.find_first_of("{}[],:<"));
    rest.remove_prefix(word.size());
    if (!word.empty() && rest.starts_with(':')) {
      json += json_string(trim(word));
    } else {
      json += word == "None" ? "null" : word;
    }
    if (rest.empty() || rest.starts_with(kQuote)) continue;
    json += rest.front();
    rest.remove_prefix(1);
  }
  return json;
}

std::string in_usual_form(std::string_view call) {
  constexpr std::string_view kStart = "call:";
  const size_t brace = call.find('{');
  if (!call.starts_with(kStart) || brace == std::string_view::npos) return std::string(call);
  return fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>",
                     json_string(Span{kStart.size(), brace}.of(call)), arguments_as_json(call.substr(brace)));
}

}  // namespace

std::optional<Span> find_results(std::string_view text, Span turn) {
  const size_t open = turn.of(text).find(kResultOpen);
  const size_t close = turn.of(text).rfind(kResultClose);
  if (close == std::string_view::npos || close < open) return std::nullopt;
  return Span{turn.begin + open + kResultOpen.size(), turn.begin + close + kResultClose.size()};
}

std::vector<int32_t> Reader::add(int32_t token) {
  const std::string text = tokenizer_->token_bytes(token).bytes;
  const auto write = [&](Place next, std::string_view usual) {
    place_ = next;
    return tokenizer_->encode(usual, Tokenizer::Specials::Omit);
  };
  if (place_ == Place::Call) {
    if (text == kCallClose) return write(Place::Text, unicode::repaired(in_usual_form(std::exchange(call_, {}))));
    call_ += text;
    return {};
  }
  if (text == kCallOpen) return write(Place::Call, "");
  if (text == "<|channel>") return write(Place::ChannelName, "<think>\n");
  if (text == kReasoningClose) return write(Place::Text, "</think>\n\n");
  if (place_ == Place::Text) return {token};
  const size_t line_end = text.find('\n');
  return line_end == std::string::npos ? std::vector<int32_t>() : write(Place::Text, text.substr(line_end + 1));
}

// A call that was cut short stays text.
std::vector<int32_t> Reader::finish() {
  return tokenizer_->encode(unicode::repaired(std::exchange(call_, {})), Tokenizer::Specials::Omit);
}

}  // namespace finetune::gemma_chat
