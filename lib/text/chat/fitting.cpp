#include "text/chat/fitting.h"

#include <algorithm>
#include <utility>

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
    if (text.size() == size) continue;
    message["content"] = std::string(text);
    conversation.corrections.emplace("BOS and EOS are not doubled");
  }
}

// Gemma 2's template refuses a system turn.
void remove_refused_system(const Format& format, Conversation& conversation) {
  if (!conversation.system_from_column || format.try_render(to_dialogue(conversation))) return;
  conversation.messages.erase(0);
  for (auto& [turn, pieces] : std::exchange(conversation.pieces, {})) conversation.pieces[turn - 1] = std::move(pieces);
  conversation.remarks.push_back(
      {fmt::format(R"({} takes no system turn, so the column "system" is not used)", format.source().name),
       "Put its text in the first question, or name another chat template.", false});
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
  conversation.corrections.emplace("tool calls without content reach the text");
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

}  // namespace

Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning) {
  remove_doubled_tokens(format, conversation);
  remove_refused_system(format, conversation);
  std::vector<Omission> omissions = find_omissions(format, conversation);
  if (count(omissions, Kind::Call) > 0) try_null_content(format, conversation, omissions);
  if (keep_reasoning && count(omissions, Kind::InlineReasoning) + count(omissions, Kind::KeyedReasoning) > 0) {
    protect_reasoning(omissions, conversation);
    omissions = find_omissions(format, conversation);
  }
  for (Remark& remark : remarks_on(format, conversation, omissions)) conversation.remarks.push_back(std::move(remark));
  return conversation;
}

}  // namespace finetune::chat
