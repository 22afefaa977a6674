#include "text/harmony.h"

#include "base/json.h"

namespace finetune::harmony {
namespace {

constexpr std::string_view kRecipient = " to=";
constexpr std::string_view kFunctions = "functions.";
constexpr std::string_view kAfterCall = "}\n</tool_call>";

}  // namespace

std::vector<int32_t> Reader::tokens_of(std::string_view text) const {
  return tokenizer_->encode(text, Tokenizer::Specials::Omit);
}

std::vector<int32_t> Reader::add(int32_t token) {
  const std::string text = tokenizer_->token_bytes(token).bytes;
  if (!in_header_) {
    if (text != kEnd && text != kReturn && text != kCall) return {token};
    in_header_ = true;
    return tokens_of(std::exchange(closing_, {}));
  }
  if (text == kMessage) return open_body();
  header_ += text;
  if (!is_first_) return {};
  held_.push_back(token);
  const auto may_start = [&](std::string_view start) {
    return header_.starts_with(start) || start.starts_with(header_);
  };
  if (may_start(kChannel) || may_start(kRecipient)) return {};
  in_header_ = is_first_ = false;
  header_.clear();
  return std::exchange(held_, {});
}

// The recipient may come before the channel, or after it.
std::vector<int32_t> Reader::open_body() {
  const std::string header = std::exchange(header_, {});
  in_header_ = is_first_ = false;
  held_.clear();
  if (const size_t at = header.find(kRecipient); at != std::string::npos) {
    std::string_view name = std::string_view(header).substr(at + kRecipient.size());
    name = name.substr(0, name.find_first_of(" <"));
    if (name.starts_with(kFunctions)) name.remove_prefix(kFunctions.size());
    closing_ = kAfterCall;
    return tokens_of(fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": ", dump_json(Json(name))));
  }
  if (header.find("analysis") == std::string::npos) return {};
  closing_ = "\n</think>\n\n";
  return tokens_of("<think>\n");
}

// A call ends at a stop token, which an answer does not include. Reasoning that was cut short stays open.
std::vector<int32_t> Reader::finish() {
  return closing_ == kAfterCall ? tokens_of(std::exchange(closing_, {})) : std::exchange(held_, {});
}

}  // namespace finetune::harmony
