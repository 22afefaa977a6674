#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"

namespace finetune {

// Something in a row that is not learned as it stands. Equal remarks are counted over all rows, and said once.
struct Remark {
  std::string what;
  std::string advice;
  bool of_turn = true;  // else of the row as a whole

  auto operator<=>(const Remark&) const = default;
};

// A stretch of a turn's content.
struct Piece {
  std::string text;
  bool learned;
};

// OpenAI's form. Templates print objects in the order of their keys, so that order is kept.
struct Conversation {
  OrderedJson messages = OrderedJson::array();  // [{"role", "content", "tool_calls", "weight", ...}]
  OrderedJson tools;                            // a list, or null
  OrderedJson variables;                        // for the template: an object, or null
  std::map<size_t, std::vector<Piece>> pieces;  // by turn, for those that are only partly learned
  std::vector<Remark> remarks;
};

// A row's cells, null where it has none. JSON may also be given as a string that holds it, as a CSV cell does.
struct ChatCells {
  OrderedJson turns;
  OrderedJson tools;
  OrderedJson system;
  OrderedJson variables;
  // TRL's and LLaMA-Factory's layouts: `turns` is a prompt, which is not learned. It and its completion may be plain
  // text.
  bool is_prompt = false;
  OrderedJson completion;
  OrderedJson history;  // [[question, answer], ...]
};

// What cannot be read is an InputError that names the turn; the caller adds the file and row.
Conversation read_conversation(const ChatCells& cells);

// Whether the text is a JSON list of turns.
bool holds_turns(std::string_view text);

// The list of turns in a text that surely is one, or is a single turn. Else null: an answer may be any other JSON.
OrderedJson turns_in(std::string_view text);

}  // namespace finetune
