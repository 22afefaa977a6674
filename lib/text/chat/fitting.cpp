#include "text/chat/fitting.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/fields.h"
#include "text/chat/omissions.h"
#include "text/chat/turn.h"

namespace finetune::chat {
namespace {

using Kind = Omission::Kind;

// The tag, such as <|im_end|>, that `text` starts with. Empty if there is none.
std::string_view leading_tag(std::string_view text) {
  text = trim(text);
  return text.starts_with('<') ? text.substr(0, text.find('>') + 1) : "";
}

// Data that was made for another trainer may already have the tokens that the template adds.
void remove_doubled_tokens(const Format& format, Conversation& conversation) {
  const std::string_view start = leading_tag(format.opening());
  const std::string_view end = format.endings().empty() ? "" : leading_tag(format.endings().back());
  for (OrderedJson& message : conversation.messages) {
    if (!message["content"].is_string()) continue;
    std::string_view text = message["content"].get_ref<const std::string&>();
    const size_t size = text.size();
    if (&message == &conversation.messages[0] && text.starts_with(start)) text.remove_prefix(start.size());
    while (message["role"] == "assistant" && !end.empty() && trim(text).ends_with(end)) {
      text = text.substr(0, text.rfind(end));
    }
    if (text.size() < size) message["content"] = std::string(text);
  }
}

// Gemma 2's template rejects a system turn, in words that give no way out.
void refuse_rejected_system(const Format& format, Conversation conversation) {
  if (conversation.messages.size() < 2 || conversation.messages[0]["role"] != "system") return;
  if (format.try_render(to_dialogue(conversation))) return;
  conversation.messages.erase(0);
  if (!format.try_render(to_dialogue(conversation))) return;
  throw InputError(
      "{} takes no system prompt. Put its text in the first question, or name another chat template in "
      "prompt.chat.template_file.",
      format.source().name);
}

int64_t count(const std::vector<Omission>& omissions, Kind kind) {
  return std::ranges::count(omissions, kind, &Omission::kind);
}

// Most templates print null content as "None", so it is given as "". But some write calls only where it is null.
void try_null_content(const Format& format, Conversation& conversation, std::vector<Omission>& omissions) {
  Conversation nulled = conversation;
  for (OrderedJson& message : nulled.messages) {
    if (message.contains("tool_calls") && is_blank(message["content"])) message["content"] = nullptr;
  }
  std::vector<Omission> left = find_omissions(format, nulled);
  if (count(left, Kind::Unknown) > 0 || count(left, Kind::Call) >= count(omissions, Kind::Call)) return;
  conversation = std::move(nulled);
  omissions = std::move(left);
}

// Moves reasoning that would be left out into the content, where the template cannot tell it from the answer.
void protect_reasoning(const std::vector<Omission>& omissions, Conversation& conversation) {
  for (const auto& [kind, turn, name] : omissions) {
    if (kind != Kind::InlineReasoning && kind != Kind::KeyedReasoning) continue;
    OrderedJson& message = conversation.messages[turn];
    std::string content = message["content"].is_string() ? message["content"].get<std::string>() : "";
    if (kind == Kind::KeyedReasoning) {
      content =
          fmt::format("<think>\n{}\n</think>\n\n{}", trim(message[kReasoningKeys[0]].get<std::string>()), content);
      for (const char* key : kReasoningKeys) message.erase(key);
    } else if (content.find("<think>") == std::string::npos) {
      content.insert(0, "<think>\n");  // R1's own answers lack it, since its prompt has it
    }
    message["content"] = hide_think_tags(content);
  }
}

bool matters(const Omission& omission, const Conversation& conversation, bool keep_reasoning, bool learned) {
  const auto& [kind, turn, name] = omission;
  if (kind == Kind::Tools || (kind == Kind::Content && name == "system")) return true;
  if (!learned || kind == Kind::Key || kind == Kind::Unknown) return false;
  // In Llama 3's format and others, a turn is either words or calls.
  if (kind == Kind::Content) return !conversation.messages[turn].contains("tool_calls");
  return keep_reasoning || kind == Kind::Call || kind == Kind::Arguments;
}

}  // namespace

Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning, bool learned) {
  remove_doubled_tokens(format, conversation);
  std::vector<Omission> omissions = find_omissions(format, conversation);
  if (count(omissions, Kind::Unknown) > 0) refuse_rejected_system(format, conversation);
  if (count(omissions, Kind::Call) > 0) try_null_content(format, conversation, omissions);
  if (keep_reasoning && count(omissions, Kind::InlineReasoning) + count(omissions, Kind::KeyedReasoning) > 0) {
    protect_reasoning(omissions, conversation);
    omissions = find_omissions(format, conversation);
  }
  for (const Omission& omission : omissions) {
    if (matters(omission, conversation, keep_reasoning, learned)) refuse_omission(format, omission);
  }
  for (Remark& remark : remarks_on(format, conversation, omissions)) conversation.remarks.push_back(std::move(remark));
  return conversation;
}

}  // namespace finetune::chat
