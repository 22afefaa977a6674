#include "text/conversation.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/fields.h"
#include "text/chat/tool_calls.h"
#include "text/chat/turn.h"
#include "text/jinja/from_json.h"

namespace finetune {
namespace {

using chat::is_blank;
using chat::unpacked;

OrderedJson turn_of(const char* role, const OrderedJson& content) { return {{"role", role}, {"content", content}}; }

OrderedJson list_of_turns(const OrderedJson& cell) {
  OrderedJson list = unpacked(cell, "the conversation");
  if (list.is_array() && !list.empty()) return list;
  throw InputError("the conversation is not a list of turns. Write it as [{{\"role\": ..., \"content\": ...}}].");
}

// A prompt or a completion: turns, one turn, or just what `role` says.
OrderedJson turns_or_text(const OrderedJson& cell, const char* role) {
  if (cell.is_array() || (cell.is_string() && holds_turns(cell.get_ref<const std::string&>())))
    return list_of_turns(cell);
  return OrderedJson::array({cell.contains("role") || cell.contains("from") ? cell : turn_of(role, cell)});
}

OrderedJson turns_of_history(const OrderedJson& cell) {
  OrderedJson turns = OrderedJson::array();
  for (const OrderedJson& entry : unpacked(cell, "the history")) {
    if (entry.is_array() && entry.size() == 2) {
      turns.push_back(turn_of("user", entry[0]));
      turns.push_back(turn_of("assistant", entry[1]));
    } else {
      turns.push_back(entry);
    }
  }
  return turns;
}

void add_turns(const OrderedJson& turns, Conversation& conversation) {
  for (const OrderedJson& turn : turns) {
    try {
      chat::add_turn(turn, conversation);
    } catch (const InputError& error) {
      throw InputError("turn {}: {}", conversation.messages.size() + 1, error.what());
    }
  }
}

// A system turn of the conversation's own comes before the column, as in LLaMA-Factory.
void add_system(const OrderedJson& system, Conversation& conversation) {
  Conversation alone;
  chat::add_turn(turn_of("system", system), alone);
  OrderedJson& messages = conversation.messages;
  if (messages[0]["role"] == "system") {
    if (messages[0]["content"] == alone.messages[0]["content"]) return;
    conversation.remarks.push_back(
        {R"(The column "system" is not used beside a system turn)", "Keep only one.", false});
    return;
  }
  messages.insert(messages.begin(), alone.messages[0]);
  for (auto& [turn, pieces] : std::exchange(conversation.pieces, {})) conversation.pieces[turn + 1] = std::move(pieces);
}

}  // namespace

Conversation read_conversation(const ChatCells& cells) {
  Conversation conversation{.tools = chat::read_tools(cells.tools)};
  if (cells.is_prompt) {
    add_turns(turns_of_history(cells.history), conversation);
    const size_t first = conversation.messages.size();
    add_turns(turns_or_text(cells.turns, "user"), conversation);
    for (size_t turn = first; turn < conversation.messages.size(); ++turn) conversation.messages[turn]["weight"] = 0;
    if (!cells.completion.is_null()) add_turns(turns_or_text(cells.completion, "assistant"), conversation);
  } else {
    add_turns(list_of_turns(cells.turns), conversation);
  }
  if (!is_blank(cells.system)) add_system(cells.system, conversation);

  if (const OrderedJson variables = unpacked(cells.variables, "chat_template_kwargs"); !variables.empty()) {
    if (!variables.is_object()) {
      throw InputError(R"(chat_template_kwargs is not an object. Write it as {{"enable_thinking": false}}.)");
    }
    conversation.variables = chat::without_nulls(variables);
  }
  return conversation;
}

OrderedJson turns_in(std::string_view text) {
  text = trim(text);
  const bool names_speaker =
      text.find("\"role\"") != std::string_view::npos || text.find("\"from\"") != std::string_view::npos;
  if (!(text.starts_with('[') || text.starts_with('{')) || !names_speaker) return nullptr;
  OrderedJson list = jinja::parse_exactly(text);
  if (list.is_object()) list = OrderedJson::array({list});
  return list.is_array() && std::any_of(list.begin(), list.end(), chat::is_turn) ? list : OrderedJson();
}

bool holds_turns(std::string_view text) {
  if (!trim(text).starts_with('[')) return false;
  const OrderedJson list = jinja::parse_exactly(text);
  return list.is_array() && !list.empty() && std::all_of(list.begin(), list.end(), [](const OrderedJson& turn) {
           return turn.contains("role") || (turn.contains("from") && turn.contains("value"));
         });
}

}  // namespace finetune
