#include "text/chat.h"

#include <algorithm>

#include "base/sha256.h"
#include "base/strings.h"
#include "text/chat/omissions.h"
#include "text/chat/sources.h"
#include "text/jinja/builtins.h"
#include "text/jinja/from_json.h"

namespace finetune {
namespace {

using chat::Format;

chat::Dialogue to_dialogue(const Conversation& conversation) {
  return {jinja::from_json(conversation.messages).items(), jinja::from_json(conversation.tools)};
}

chat::Source main_source(const tokenizers::Settings& settings, const std::optional<fs::path>& file) {
  if (file) return {read_file(*file), file->string()};
  if (auto source = chat::find_source(settings, "default")) return std::move(*source);
  throw InputError(
      "{}: the model has no chat template. Use its instruction-tuned variant, or set "
      "prompt.chat.template_file.",
      settings.folder.string());
}

// Of the special tokens that follow an answer: EOS if it is one of them, else the first.
std::optional<int32_t> find_end_of_turn(const Format& format, const Tokenizer& tokenizer) {
  for (const std::string& ending : format.endings()) {
    std::vector<int32_t> ids = tokenizer.encode(ending, Tokenizer::Specials::Omit);
    std::erase_if(ids, [&](int32_t id) { return !tokenizer.is_special(id); });
    if (std::ranges::count(ids, tokenizer.eos_id()) > 0) return tokenizer.eos_id();
    if (!ids.empty()) return ids[0];
  }
  return format.endings().empty() ? tokenizer.eos_id() : std::nullopt;
}

// An answer runs through its end-of-turn token, whether the template writes more after that or writes it just outside.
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

struct ChatTemplate::State {
  const Format& format(const Conversation& conversation) const {
    return conversation.tools.is_null() ? formats.front() : formats.back();
  }

  std::vector<Format> formats;  // the default, then that for tool use if the model has one
  std::string fingerprint;
  mutable chat::Omissions omissions;
};

ChatTemplate::ChatTemplate(const fs::path& model_folder, const std::optional<fs::path>& template_file,
                           std::time_t now) {
  const tokenizers::Settings settings(model_folder);
  jinja::Dict variables = jinja::global_functions(now);
  const std::string today = jinja::format_time(now, "%F");
  for (const auto& [name, token] : settings.named_tokens) variables.set(name, token);

  auto state = std::make_unique<State>();
  state->formats.emplace_back(main_source(settings, template_file), variables);
  if (auto source = template_file ? std::nullopt : chat::find_source(settings, "tool_use")) {
    state->formats.emplace_back(std::move(*source), variables);
  }

  Sha256 hash;
  hash.add("chat 1\n").add(Json(settings.named_tokens).dump());
  for (const Format& format : state->formats) {
    const std::string& source = format.source().text;
    hash.add(sha256(source)).add(source.find("strftime_now") == std::string::npos ? "" : today);
  }
  state->fingerprint = hash.finish();
  state_ = std::move(state);
}

ChatTemplate::ChatTemplate(ChatTemplate&&) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const Conversation& conversation) const {
  return state_->format(conversation).render(to_dialogue(conversation)).text;
}

std::string ChatTemplate::render_prompt(const Conversation& conversation) const {
  return state_->format(conversation).render(to_dialogue(conversation), true).text;
}

EncodedChat ChatTemplate::encode(const Conversation& conversation, const Tokenizer& tokenizer) const {
  const Format& format = state_->format(conversation);
  const chat::Dialogue dialogue = to_dialogue(conversation);
  const jinja::Rendering rendering = format.render(dialogue);
  state_->omissions.check(format, dialogue, rendering.text);

  std::vector<Span> answers = format.answers(dialogue, rendering);
  std::vector<int32_t> ids = tokenizer.encode_spans(rendering.text, answers);
  std::vector<int32_t> labels(ids.size(), EncodedChat::kIgnored);
  const std::optional<int32_t> end_of_turn = find_end_of_turn(format, tokenizer);
  for (const Span& answer : answers) {
    const size_t end = answer_end(ids, answer, end_of_turn, tokenizer);
    for (size_t i = answer.begin; i < end; ++i) labels[i] = ids[i];
  }
  return {std::move(ids), std::move(labels)};
}

std::set<std::string> ChatTemplate::omissions() const { return state_->omissions.warnings(); }

std::optional<int32_t> ChatTemplate::end_of_turn_id(const Tokenizer& tokenizer) const {
  return find_end_of_turn(state_->formats.front(), tokenizer);
}

std::string ChatTemplate::fingerprint() const { return state_->fingerprint; }

}  // namespace finetune
