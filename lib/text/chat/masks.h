#pragma once

#include <optional>

#include "text/conversation.h"

// How data says which turns, and which parts of them, are learned.
namespace finetune::chat {

// Removes the flags of a turn or of a part of its content, and gives what they say, if anything. `weight` stays.
std::optional<bool> take_flags(OrderedJson& object, Conversation& conversation);

// Removes Axolotl's ranges of characters from the message, and cuts its content by them. Empty if it has none.
std::vector<Piece> take_ranges(OrderedJson& message);

}  // namespace finetune::chat
