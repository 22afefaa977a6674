#include "text/chat_sources.h"

#include "hub/hub.h"
#include "text/tokenizer.h"
#include "text/tokenizer_files.h"
#include "text/tokenizers/settings.h"

namespace finetune {
namespace {

// ChatML has no tools. These go into the system turn, and calls are written as Qwen writes them, which servers can
// read.
constexpr std::string_view kChatMlTemplate = R"({%- set has_system = messages[0]['role'] == 'system' %}
{%- if tools %}
  {{- '<|im_start|>system\n' + (messages[0]['content'] + '\n\n' if has_system else '') + '<tools>\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
  {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
  {{- '<|im_start|>' + message['role'] + '\n' + (message['content'] or '') }}
  {%- for call in message['tool_calls'] or [] %}
    {%- set arguments = call['function']['arguments'] %}
    {{- ('\n' if message['content'] or not loop.first else '') + '<tool_call>\n{"name": ' }}
    {{- call['function']['name'] | tojson }}
    {{- ', "arguments": ' + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

std::string template_in(const fs::path& folder, const std::string& name) {
  if (const auto source = tokenizers::Settings(folder).chat_template("default")) return source->text;
  throw ConfigError("prompt.chat.template_from: {} has no chat template. Name an instruction-tuned model, or `chatml`.",
                    name);
}

// Pretraining gave such a model no text without its BOS.
bool opens_with_bos(const fs::path& model) {
  return !load_tokenizer(model)->encode("", Tokenizer::Specials::AddBefore).empty();
}

}  // namespace

std::optional<std::string> configured_chat_template(const PromptConfig& prompt, const fs::path& model) {
  if (!prompt.chat) return std::nullopt;
  const ChatConfig& chat = *prompt.chat;
  if (chat.template_file) return read_chat_template(*chat.template_file);
  if (!chat.template_from) return chat.template_text;
  if (chat.template_from == kChatMl)
    return fmt::format("{}{}", opens_with_bos(model) ? "{{- bos_token }}\n" : "", kChatMlTemplate);
  return template_in(fetch_model(*chat.template_from, ModelFiles::Description).folder, *chat.template_from);
}

void add_missing_tokens(const std::string& template_from, const fs::path& model, std::vector<std::string>& new_tokens) {
  std::vector<std::string> markers = {"<|im_start|>", "<|im_end|>"};
  if (template_from != kChatMl) {
    markers.clear();
    const fs::path folder = fetch_model(template_from, ModelFiles::Description).folder;
    const std::string source = template_in(folder, template_from);
    const std::unique_ptr<Tokenizer> theirs = load_tokenizer(folder);
    for (const int32_t id : theirs->encode(source, Tokenizer::Specials::Omit)) {
      const std::string text = theirs->token_bytes(id).bytes;
      if (theirs->is_special(id)) markers.push_back(text);
    }
  }
  const std::unique_ptr<Tokenizer> own = load_tokenizer(model);
  for (const std::string& marker : markers) {
    const std::vector<int32_t> ids = own->encode(marker, Tokenizer::Specials::Omit);
    const bool is_known = !ids.empty() && own->is_special(ids.back()) && own->token_bytes(ids.back()).bytes == marker;
    if (!is_known && std::ranges::count(new_tokens, marker) == 0) new_tokens.push_back(marker);
  }
}

}  // namespace finetune
