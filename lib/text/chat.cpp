#include "text/chat.h"

#include <algorithm>

#include "base/sha256.h"
#include "text/chat/format.h"
#include "text/gemma_chat.h"
#include "text/harmony.h"
#include "text/jinja/builtins.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

using chat::Format;

tokenizers::TemplateSource main_source(const tokenizers::Settings& settings, const ChatOptions& options) {
  if (options.template_text) return {*options.template_text, "the chat template's text"};
  if (const auto& file = options.template_file) return {read_chat_template(*file), file->string()};
  if (auto source = settings.chat_template("default")) return std::move(*source);
  throw InputError(
      "{}: the model has no chat template. Use its instruction-tuned variant, or set prompt.chat.template_file.",
      settings.folder.string());
}

// EOS if EOS is among the special tokens that follow an answer, else the first of those tokens.
std::optional<int32_t> find_end_of_turn(const Format& format, const Tokenizer& tokenizer) {
  if (format.is_harmony()) return marker_id(harmony::kReturn, tokenizer);
  for (const std::string& ending : format.endings()) {
    std::vector<int32_t> ids = tokenizer.encode(ending, Tokenizer::Specials::Omit);
    std::erase_if(ids, [&](int32_t id) { return !tokenizer.is_special(id); });
    if (std::ranges::count(ids, tokenizer.eos_id()) > 0) return tokenizer.eos_id();
    if (!ids.empty()) return ids[0];
  }
  return format.endings().empty() ? tokenizer.eos_id() : std::nullopt;
}

// An answer runs through its end-of-turn token, which may lie inside the turn's span or just after the span.
size_t answer_end(std::span<const int32_t> ids, Span answer, std::optional<int32_t> end_of_turn,
                  const Tokenizer& tokenizer) {
  for (size_t end = answer.end; end > answer.begin; --end) {
    if (ids[end - 1] == end_of_turn) return end;
  }
  for (size_t next = answer.end; next < ids.size(); ++next) {
    if (ids[next] == end_of_turn) return next + 1;
    if (!trim(tokenizer.decode(ids.subspan(next, 1), false)).empty()) break;
  }
  return answer.end;
}

}  // namespace

const Format& ChatTemplate::format_for(const Conversation& conversation) const {
  return conversation.tools.is_null() ? formats_.front() : formats_.back();
}

Conversation ChatTemplate::fitted(Conversation conversation, bool learned) const {
  OrderedJson own = std::exchange(conversation.variables, options_.variables);
  if (conversation.variables.is_null()) std::swap(conversation.variables, own);
  if (!own.is_null()) conversation.variables.update(own);
  const Format& format = format_for(conversation);
  return chat::fit_to(format, std::move(conversation), options_.keep_reasoning, learned);
}

ChatTemplate::ChatTemplate(const fs::path& model_folder, const ChatOptions& options) : options_(options) {
  const tokenizers::Settings settings(model_folder);
  jinja::Dict variables = jinja::global_functions(options.now);
  const std::string today = jinja::format_time(options.now, "%F");
  for (const auto& [name, token] : settings.named_tokens) variables.set(name, token);

  formats_.emplace_back(main_source(settings, options), variables);
  const bool replaced = options.template_file || options.template_text;
  if (auto source = replaced ? std::nullopt : settings.chat_template("tool_use"))
    formats_.emplace_back(std::move(*source), variables);

  Sha256 hash;
  hash.add("chat 1\n").add(Json(settings.named_tokens).dump());
  for (const Format& format : formats_) {
    const std::string& source = format.source().text;
    hash.add(sha256(source)).add(source.find("strftime_now") == std::string::npos ? "" : today);
    if (format.is_harmony()) hash.add("harmony");
    if (format.is_gemma() || format.doubles_reasoning()) hash.add("keyed reasoning");
  }
  fingerprint_ = hash.finish();
}

bool ChatTemplate::is_in(const fs::path& model_folder) {
  return tokenizers::Settings(model_folder).chat_template("default").has_value();
}

ChatTemplate::ChatTemplate(ChatTemplate&&) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Conversation& conversation) const {
  const Format& format = format_for(conversation);
  return expand_pictures(format.render(format.to_dialogue(fitted(conversation))).text, conversation.picture_texts);
}

std::string ChatTemplate::render_prompt(const Conversation& conversation) const {
  const Format& format = format_for(conversation);
  return expand_pictures(format.render(format.to_dialogue(fitted(conversation)), true).text,
                         conversation.picture_texts);
}

EncodedChat ChatTemplate::encode(const Conversation& conversation, const Tokenizer& tokenizer) const {
  const Format& format = format_for(conversation);
  Conversation adapted = fitted(conversation, /*learned=*/true);
  const chat::Dialogue dialogue = format.to_dialogue(adapted);
  const jinja::Rendering rendering = format.render(dialogue);

  auto [spans, masked] = format.answers(dialogue, rendering, adapted.pieces);
  const size_t answers = spans.size();
  spans.insert(spans.end(), masked.begin(), masked.end());
  const std::string text = expand_pictures(rendering.text, conversation.picture_texts, spans);
  std::vector<int32_t> ids = tokenizer.encode_spans(text, spans);
  std::vector<int32_t> labels(ids.size(), EncodedChat::kIgnored);
  const std::optional<int32_t> end_of_turn = find_end_of_turn(format, tokenizer);
  for (size_t span = 0; span < spans.size(); ++span) {
    const bool learned = span < answers;
    const size_t end = learned ? answer_end(ids, spans[span], end_of_turn, tokenizer) : spans[span].end;
    for (size_t i = spans[span].begin; i < end; ++i) labels[i] = learned ? ids[i] : EncodedChat::kIgnored;
    // A model that learned this token after an answer would not stop there.
    if (format.is_harmony() && end > 0 && ids[end - 1] == marker_id(harmony::kEnd, tokenizer))
      labels[end - 1] = EncodedChat::kIgnored;
  }
  return {std::move(ids), std::move(labels), std::move(adapted.remarks)};
}

std::optional<int32_t> ChatTemplate::end_of_call_id(const Tokenizer& tokenizer) const {
  if (formats_.front().is_harmony()) return marker_id(harmony::kCall, tokenizer);
  return formats_.front().is_gemma() ? marker_id(gemma_chat::kResultOpen, tokenizer) : std::nullopt;
}

CallFormat ChatTemplate::call_format() const {
  const Format& format = formats_.back();
  const auto writes = [&](std::string_view text) { return format.source().text.find(text) != std::string::npos; };
  if (format.is_harmony()) return CallFormat::Harmony;
  if (format.is_gemma()) return CallFormat::Gemma;
  if (writes("<tool_call>")) return writes("<function=") ? CallFormat::FunctionTags : CallFormat::Tagged;
  return writes(R"("parameters": )") && format.mentions("ipython") ? CallFormat::BareJson : CallFormat::Tagged;
}

std::unique_ptr<AnswerReader> ChatTemplate::answer_reader(const Tokenizer& tokenizer) const {
  if (formats_.front().is_harmony()) return std::make_unique<harmony::Reader>(tokenizer);
  if (formats_.front().is_gemma()) return std::make_unique<gemma_chat::Reader>(tokenizer);
  return std::make_unique<AnswerReader>();
}

std::optional<std::string> ChatTemplate::sole_source() const {
  return formats_.size() == 1 ? std::optional(formats_[0].source().text) : std::nullopt;
}

std::optional<int32_t> ChatTemplate::end_of_turn_id(const Tokenizer& tokenizer) const {
  return find_end_of_turn(formats_.front(), tokenizer);
}

}  // namespace finetune
