#pragma once

#include <array>
#include <optional>

#include "text/conversation.h"

namespace finetune::chat {

// How data says which turns, and which parts of them, are learned.

// Removes the flags of a turn or of a part of its content, and gives what they say, if anything. `weight` stays.
std::optional<bool> take_flags(OrderedJson& object, Conversation& conversation);

// Removes Axolotl's ranges of characters from the message, and cuts its content by them. Empty if it has none.
std::vector<Piece> take_ranges(OrderedJson& message);

// Where data keeps a turn's reasoning. The first is the one that most templates read.
inline constexpr std::array kReasoningKeys = {"reasoning_content", "reasoning", "thinking"};

// Whether this is a turn by a speaker that we know, and not some other object with a `role`.
bool is_turn(const OrderedJson& value);

// Appends the turn in OpenAI's form, from any layout that we know.
void add_turn(const OrderedJson& turn, Conversation& conversation);

}  // namespace finetune::chat
