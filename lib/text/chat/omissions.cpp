#include "text/chat/omissions.h"

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/methods.h"
#include "text/jinja/operators.h"

namespace finetune::chat {
namespace {

using jinja::Value;

bool holds(std::string_view text, std::string_view part) { return jinja::find(text, part) != std::string_view::npos; }

// Content may be in the text in another form, so the proof is that changing it changes nothing.
bool omits_content(const Format& format, const Dialogue& dialogue, size_t index, const std::string& text) {
  const Value content = attribute(dialogue.messages[index], "content");
  if (content.is<std::string>() && holds(text, trim(content.string()))) return false;
  jinja::Dict message = dialogue.messages[index].dict();
  message.set("content", content.is<std::string>() ? Value(content.string() + ".") : jinja::Sequence{{content}});
  Dialogue changed = dialogue;
  changed.messages[index] = std::move(message);
  return format.try_render(changed) == text;
}

}  // namespace

void Omissions::check(const Format& format, const Dialogue& dialogue, const std::string& text) {
  const Source& source = format.source();
  if (dialogue.tools.truthy() && !holds(source.text, "tools")) add(format, "the list of tools");
  std::set<std::string> roles;
  for (size_t i = 0; i < dialogue.messages.size(); ++i) {
    const Value& message = dialogue.messages[i];
    if (attribute(message, "tool_calls").truthy() && !holds(source.text, "tool_calls")) {
      throw InputError(
          "turn {} has tool calls, which {} cannot write. Name a chat template in the config that can, or "
          "put the calls in the turn's content.",
          i + 1, source.name);
    }
    const std::string role = attribute(message, "role").string();
    if (roles.insert(role).second && omits_content(format, dialogue, i, text)) {
      add(format, fmt::format("the content of \"{}\" turns", role));
    }
  }
}

void Omissions::add(const Format& format, const std::string& what) {
  const std::lock_guard lock(mutex_);
  warnings_.insert(
      fmt::format("{} leaves out {}. If the model should see it, name another chat template in the config.",
                  format.source().name, what));
}

std::set<std::string> Omissions::warnings() const {
  const std::lock_guard lock(mutex_);
  return warnings_;
}

}  // namespace finetune::chat
