#pragma once

#include <initializer_list>
#include <optional>

#include "text/conversation.h"

// What the readers of turns, tool calls and masks share.
namespace finetune::chat {

// A string stands for the JSON that it holds. `what` is for messages.
OrderedJson unpacked(const OrderedJson& value, std::string_view what);

// Parquet and Arrow fill the keys that only other rows have with null.
OrderedJson without_nulls(const OrderedJson& object);

// Removes the key, and gives its value or null.
OrderedJson take(OrderedJson& object, const std::string& key);

// Null, or a string, list or object with nothing in it.
bool is_blank(const OrderedJson& value);

// The start of a name from the data, in double quotes.
std::string quoted_name(std::string_view name);

// `owner` is such as "a tool call".
void remark_on_other_keys(const OrderedJson& object, std::initializer_list<std::string_view> known,
                          std::string_view owner, Conversation& conversation);

}  // namespace finetune::chat
