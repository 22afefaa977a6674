#pragma once

#include <map>

#include "base/json.h"
#include "base/strings.h"
#include "text/picture_marks.h"

namespace finetune {

// A warning that part of a row is not learned as written. Equal remarks are counted over all rows and reported once.
struct Remark {
  std::string what;
  std::string advice;
  bool of_turn = true;  // else of the row as a whole

  auto operator<=>(const Remark&) const = default;
};

// A slice of a turn's content.
struct Piece {
  std::string text;
  bool learned;
};

// OpenAI's form. Templates print objects in the order of their keys, so that order is kept.
struct Conversation {
  OrderedJson messages = OrderedJson::array();  // [{"role", "content", "tool_calls", "weight", ...}]
  OrderedJson tools;                            // a list, or null
  OrderedJson variables;                        // for the template: an object, or null
  std::map<size_t, std::vector<Piece>> pieces;  // by turn, for turns that are only partly learned
  std::vector<Remark> remarks;
  std::vector<OrderedJson> pictures;  // a source for each kPicturePart in the turns, as PictureSet::add takes it
  PictureTexts picture_texts;         // set by the caller once the pictures are read
};

// A row's cells; a missing cell is null. A cell may also be a string of JSON, as in a CSV file.
struct ChatCells {
  OrderedJson turns;
  OrderedJson tools;
  OrderedJson system;
  OrderedJson variables;
  // TRL's and LLaMA-Factory's layouts: `turns` is a prompt, which is not learned. Either cell may be plain text.
  bool is_prompt = false;
  OrderedJson completion;
  OrderedJson history;  // [[question, answer], ...]
  // A list of pictures' sources, or null in data that has no such column. Unset: the turns' pictures are not wanted.
  std::optional<OrderedJson> images;
};

// A malformed turn is an InputError that names the turn; the caller adds the file and row.
Conversation read_conversation(const ChatCells& cells);

// Whether the turn's `content` is a list of parts; and whether a part is a picture.
bool holds_parts(const OrderedJson& turn);
bool is_picture_part(const OrderedJson& part);

// Whether the text is a JSON list of turns.
bool holds_turns(std::string_view text);

// The turns in a text that is clearly one turn or a list of turns. Otherwise null, since an answer may be other JSON.
OrderedJson turns_in(std::string_view text);

namespace chat {

// The keys under which data keeps a turn's reasoning. Most templates read the first.
inline constexpr std::array kReasoningKeys = {"reasoning_content", "reasoning", "thinking"};

// Whether the value is null, white space, or an empty list or object.
inline bool is_blank(const OrderedJson& value) {
  return value.is_string() ? trim(value.get_ref<const std::string&>()).empty() : value.empty();
}

// The start of a name from the data, in double quotes.
inline std::string quoted_name(std::string_view name) { return dump_json(utf8_prefix(name, 60)); }

}  // namespace chat
}  // namespace finetune
