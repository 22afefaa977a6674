// Finds what a chat template would leave out of a conversation, and works around the omission or refuses the row.

#include <algorithm>

#include "text/chat/format.h"
#include "text/gemma_chat.h"

namespace finetune::chat {
namespace {

// A part of a conversation that does not reach the text. Templates silently skip whatever they do not know.
struct Omission {
  enum class Kind { Content, InlineReasoning, KeyedReasoning, Call, Arguments, Key, Tools, Unknown };

  Kind kind;
  size_t turn = 0;
  std::string name;  // the role, the function or the key
};

using Kind = Omission::Kind;

constexpr std::string_view kMarker = "^~^";  // which no change of case or escaping alters

// A template may reword, reorder or escape text, and a short text may be there by chance. So a copy of the conversation
// gets a numbered marker in each of its parts, and the markers that one rendering lacks show what is left out.
class Probe {
 public:
  Probe(const Format& format, Conversation conversation) : format_(format), marked_(std::move(conversation)) {
    if (!marked_.tools.empty()) {
      OrderedJson& tool = marked_.tools[0];
      const bool named = tool.contains("function") && tool["function"].contains("name");
      mark(named ? tool["function"]["name"] : tool, {Kind::Tools});
    }
    for (size_t turn = 0; turn < marked_.messages.size(); ++turn) mark_turn(marked_.messages[turn], turn);
  }

  std::vector<Omission> missing() const {
    const std::optional<std::string> text = format_.try_render(format_.to_dialogue(marked_));
    if (!text) return {{Kind::Unknown}};
    std::vector<size_t> seen(parts_.size());
    for (size_t at = 0; (at = text->find(kMarker, at)) != std::string::npos;) {
      const size_t number = std::strtoull(text->c_str() + (at += kMarker.size()), nullptr, 10);
      if (number / 2 < seen.size()) seen[number / 2] |= size_t{1} << (number % 2);
    }
    std::vector<Omission> lost;
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (seen[part] != wanted_[part]) lost.push_back(parts_[part]);
    }
    return lost;
  }

 private:
  void add_part(Omission part) {
    parts_.push_back(std::move(part));
    wanted_.push_back(0);
  }

  // A marker for the latest part: side 0 marks the part's end, and side 1 its start.
  std::string marker(size_t side = 0) {
    wanted_.back() |= size_t{1} << side;
    return fmt::format("{}{}^", kMarker, (2 * (parts_.size() - 1)) + side);
  }

  // Templates look for tags at the ends of a text, so the markers go inside any such tags.
  std::string with_markers(std::string text) {
    text.insert(text.ends_with('>') ? std::min(text.rfind('<'), text.size()) : text.size(), marker());
    return text.starts_with('<') ? text : marker(1) + text;
  }

  void mark(OrderedJson& value, Omission part) {
    if (is_blank(value)) return;
    add_part(std::move(part));
    if (value.is_object()) {
      value[marker()] = "";
    } else if (value.is_array()) {
      value.push_back(marker());
    } else {
      value = with_markers(value.is_string() ? value.get<std::string>() : "");
    }
  }

  void mark_content(OrderedJson& message, size_t turn) {
    constexpr std::string_view kEnd = "</think>";
    const std::string role = message["role"];
    OrderedJson& content = message["content"];
    const std::string text = content.is_string() && role == "assistant" ? content.get<std::string>() : "";
    const size_t end = text.find(kEnd);
    if (end == std::string::npos) return mark(content, {Kind::Content, turn, role});
    std::string reasoning = text.substr(0, end);
    if (!trim(reasoning).empty() && trim(reasoning) != "<think>") {
      add_part({Kind::InlineReasoning, turn});
      reasoning += marker();
    }
    content = text.substr(end + kEnd.size());
    mark(content, {Kind::Content, turn, role});
    content = reasoning.append(kEnd).append(content.get_ref<const std::string&>());
  }

  void mark_turn(OrderedJson& message, size_t turn) {
    constexpr std::array kBookkeeping = {"role", "content", "tool_calls", "weight", "tool_call_id", "id"};
    mark_content(message, turn);
    const OrderedJson reasoning = message.value(kReasoningKeys[0], OrderedJson());
    OrderedJson marked_reasoning = reasoning;
    if (reasoning.is_string()) mark(marked_reasoning, {Kind::KeyedReasoning, turn});
    const bool is_result = message["role"] == "tool";
    for (auto& [key, value] : message.get_ref<OrderedJson::object_t&>()) {
      if (value.is_string() && value == reasoning && std::ranges::count(kReasoningKeys, key) > 0) {
        value = marked_reasoning;
      } else if (key == "name" ? !is_result : std::ranges::count(kBookkeeping, key) == 0 && !format_.mentions(key)) {
        mark(value, {Kind::Key, turn, key});  // a key that the template mentions may act without being printed
      }
    }
    if (!message.contains("tool_calls")) return;
    for (OrderedJson& call : message["tool_calls"]) {
      mark(call["function"]["name"], {Kind::Call, turn});
      mark(call["function"]["arguments"], {Kind::Arguments, turn});
    }
  }

  const Format& format_;
  Conversation marked_;
  std::vector<Omission> parts_;
  std::vector<size_t> wanted_;  // by part: a bit for each of its markers
};

Remark remark_on(const Omission& omission, const Format& format) {
  const std::string& source = format.source().name;
  const auto leaves_out = [&](std::string_view what, bool of_turn = true) -> Remark {
    return {fmt::format("{} leaves out {}", source, what),
            "If the model should see it, name another chat template in prompt.chat.template_file.", of_turn};
  };
  switch (omission.kind) {
    case Kind::Content:
      return leaves_out(fmt::format("the content of {} turns", quoted_name(omission.name)));
    case Kind::Call:
    case Kind::Arguments:
      return leaves_out(R"("tool_calls", or their arguments)");
    case Kind::Tools:
      return leaves_out(R"(the list of tools ("tools"))", false);
    case Kind::Unknown:
      return {fmt::format("It cannot be checked what {} leaves out", source), "Look with `finetune preview`.", false};
    case Kind::Key:
      return {fmt::format("Nothing reads the key {}", quoted_name(omission.name)),
              R"(Move its text into "content", or remove it. "weight": 0 keeps a turn from being learned.)"};
    default:
      if (format.is_harmony()) {
        return {fmt::format("{} leaves out the reasoning of all but the last answer", source),
                "To learn the rest, add rows that end at those turns."};
      }
      if (format.is_gemma()) {
        return {fmt::format("{} leaves out the reasoning of some turns", source),
                "prompt.chat.keep_reasoning keeps that of answers. To learn that of calls, add rows that end at them."};
      }
      return {fmt::format(R"({} leaves out the reasoning ("<think>" or "reasoning_content"))", source),
              "prompt.chat.keep_reasoning chooses that."};
  }
}

[[noreturn]] void refuse_omission(const Format& format, const Omission& omission) {
  const bool reasoning = omission.kind == Kind::InlineReasoning || omission.kind == Kind::KeyedReasoning;
  const Remark remark = remark_on(omission, format);
  throw InputError("{}{}. Name a chat template that can write that, in prompt.chat.template_file, or {}.",
                   remark.of_turn ? fmt::format("turn {}: ", omission.turn + 1) : "", remark.what,
                   reasoning ? "set prompt.chat.keep_reasoning to false" : "move it into a question or an answer");
}

// Remarks on the omissions, and on the roles and variables that the template does not know.
void add_remarks(const Format& format, const std::vector<Omission>& omissions, Conversation& conversation) {
  std::set<std::pair<size_t, Remark>> by_turn;
  for (const Omission& omission : omissions) by_turn.emplace(omission.turn, remark_on(omission, format));
  std::vector<Remark>& remarks = conversation.remarks;
  for (const auto& [turn, remark] : by_turn) remarks.push_back(remark);

  for (const OrderedJson& message : conversation.messages) {
    const std::string role = message["role"];
    if (role == "system" || role == "user" || role == "assistant" || role == "tool") continue;
    const std::string& source = format.source().text;
    if (source.find("'" + role + "'") != std::string::npos || source.find('"' + role + '"') != std::string::npos)
      continue;
    remarks.push_back({fmt::format("The role {} is unknown, and is not learned", quoted_name(role)),
                       "Use system, user, assistant or tool."});
  }
  for (const auto& variable : conversation.variables.items()) {
    if (format.mentions(variable.key())) continue;
    remarks.push_back({fmt::format("{} has no variable {}", format.source().name, quoted_name(variable.key())),
                       "Correct it in chat_template_kwargs or prompt.chat.template_kwargs, or remove it.", false});
  }
}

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
    while (message["role"] == "assistant" && !end.empty() && trim(text).ends_with(end))
      text = text.substr(0, text.rfind(end));
    if (text.size() < size) message["content"] = std::string(text);
  }
}

// Some templates, such as Gemma 2's, reject a system turn with a message that offers no fix. Rendering with and
// without that turn detects the case.
void refuse_rejected_system(const Format& format, Conversation conversation) {
  if (conversation.messages.size() < 2 || conversation.messages[0]["role"] != "system") return;
  if (format.try_render(format.to_dialogue(conversation))) return;
  conversation.messages.erase(0);
  if (!format.try_render(format.to_dialogue(conversation))) return;
  throw InputError(
      "{} takes no system prompt. Put its text in the first question, or name another chat template in "
      "prompt.chat.template_file.",
      format.source().name);
}

int64_t count(const std::vector<Omission>& omissions, Kind kind) {
  return std::ranges::count(omissions, kind, &Omission::kind);
}

// Null content becomes "", since most templates would print "None". But some write tool calls only for null content.
void try_null_content(const Format& format, Conversation& conversation, std::vector<Omission>& omissions) {
  Conversation nulled = conversation;
  for (OrderedJson& message : nulled.messages) {
    if (message.contains("tool_calls") && is_blank(message["content"])) message["content"] = nullptr;
  }
  std::vector<Omission> left = Probe(format, nulled).missing();
  if (count(left, Kind::Unknown) > 0 || count(left, Kind::Call) >= count(omissions, Kind::Call)) return;
  conversation = std::move(nulled);
  omissions = std::move(left);
}

// In Harmony, the tags would land in the channel of the answer. Gemma writes a calling turn's content after the
// results.
bool can_keep_reasoning(const Format& format, const OrderedJson& message) {
  return !format.is_harmony() && !(format.is_gemma() && message.contains("tool_calls"));
}

// Moves reasoning that would be left out into the content, where the template takes it for part of the answer.
void protect_reasoning(const Format& format, const std::vector<Omission>& omissions, Conversation& conversation) {
  for (const auto& [kind, turn, name] : omissions) {
    if (kind != Kind::InlineReasoning && kind != Kind::KeyedReasoning) continue;
    OrderedJson& message = conversation.messages[turn];
    if (!can_keep_reasoning(format, message)) continue;
    std::string content = message["content"].is_string() ? message["content"].get<std::string>() : "";
    if (kind == Kind::KeyedReasoning) {
      const std::string reasoning(trim(message[kReasoningKeys[0]].get<std::string>()));
      content = format.is_gemma() ? fmt::format("{}{}\n{}{}", gemma_chat::kReasoningOpen, reasoning,
                                                gemma_chat::kReasoningClose, trim(content))
                                  : fmt::format("<think>\n{}\n</think>\n\n{}", reasoning, content);
      for (const char* key : kReasoningKeys) message.erase(key);
    } else if (content.find("<think>") == std::string::npos) {
      content.insert(0, "<think>\n");  // DeepSeek-R1 has the opening tag in its prompt instead
    }
    message["content"] = hide_think_tags(content);
  }
}

// Some templates take reasoning only from a key, which in Harmony is `thinking`.
void move_reasoning_to_its_key(Conversation& conversation, std::string_view open, std::string_view closing) {
  for (OrderedJson& message : conversation.messages) {
    if (message["role"] != "assistant") continue;
    const std::string content = message["content"].is_string() ? message["content"].get<std::string>() : "";
    const size_t close = content.find(closing);
    if (trim(content).starts_with(open) && close != std::string::npos && !message.contains(kReasoningKeys[0])) {
      const std::string_view reasoning = trim(Span{content.find(open) + open.size(), close}.of(content));
      if (!reasoning.empty()) message[kReasoningKeys[0]] = reasoning;
      message["content"] =
          content.substr(std::min(content.find_first_not_of('\n', close + closing.size()), content.size()));
    }
    if (message.contains(kReasoningKeys[0])) message["thinking"] = OrderedJson(message[kReasoningKeys[0]]);
  }
}

bool matters(const Format& format, const Omission& omission, const Conversation& conversation, bool keep_reasoning,
             bool learned) {
  const auto& [kind, turn, name] = omission;
  if (kind == Kind::Tools || (kind == Kind::Content && name == "system")) return true;
  if (!learned || kind == Kind::Key || kind == Kind::Unknown) return false;
  // In Llama 3's format and others, a turn holds either text or tool calls.
  if (kind == Kind::Content) return !conversation.messages[turn].contains("tool_calls");
  if (kind == Kind::Call || kind == Kind::Arguments) return true;
  return keep_reasoning && can_keep_reasoning(format, conversation.messages[turn]);
}

}  // namespace

Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning, bool learned) {
  remove_doubled_tokens(format, conversation);
  if (format.is_gemma())
    move_reasoning_to_its_key(conversation, gemma_chat::kReasoningOpen, gemma_chat::kReasoningClose);
  if (format.is_harmony() || format.is_gemma() || format.doubles_reasoning())
    move_reasoning_to_its_key(conversation, "<think>", "</think>");
  std::vector<Omission> omissions = Probe(format, conversation).missing();
  if (count(omissions, Kind::Unknown) > 0) refuse_rejected_system(format, conversation);
  if (count(omissions, Kind::Call) > 0) try_null_content(format, conversation, omissions);
  if (keep_reasoning && count(omissions, Kind::InlineReasoning) + count(omissions, Kind::KeyedReasoning) > 0) {
    protect_reasoning(format, omissions, conversation);
    omissions = Probe(format, conversation).missing();
  }
  for (const Omission& omission : omissions) {
    if (matters(format, omission, conversation, keep_reasoning, learned)) refuse_omission(format, omission);
  }
  add_remarks(format, omissions, conversation);
  return conversation;
}

}  // namespace finetune::chat
