#include "serve/prompt_limits.h"

#include "telemetry/http_message.h"

namespace finetune {
namespace {

// A JSON value costs memory, and a template writes something for it, even if it has no text.
constexpr size_t kBytesPerValue = 16;
// That leaves room for keys, and for what a template leaves out, where all tokens are short.
constexpr size_t kLeastBytesPerToken = 32;

size_t weigh_json(const OrderedJson& value, bool with_text) {
  size_t bytes = kBytesPerValue;
  if (value.is_string() && with_text) bytes += value.get_ref<const std::string&>().size();
  if (!value.is_structured()) return bytes;
  for (auto member = value.begin(); member != value.end(); ++member)
    bytes += (value.is_object() ? member.key().size() : 0) + weigh_json(*member, with_text);
  return bytes;
}

}  // namespace

bool cuts_text(const ServedModel& model, const Prompter& prompter) {
  const std::optional<FeatureConfig>& input = prompter.recipe().config().input_feature;
  return model.kind() == ServedModel::Kind::Reward || (input && input->max_sequence_length);
}

void check_before_tokenising(const ServedModel& model, const OrderedJson& given, const std::string& name,
                             bool text_is_cut, size_t copies) {
  const size_t most = model.max_length() * std::max(model.longest_token(), kLeastBytesPerToken);
  if (copies * weigh_json(given, !text_is_cut) <= most) return;
  throw Refusal(
      400,
      fmt::format("{} is too long for the maximum context length, which is {} tokens (--max_length). Shorten it.", name,
                  model.max_length()),
      {}, "context_length_exceeded");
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

}  // namespace finetune
