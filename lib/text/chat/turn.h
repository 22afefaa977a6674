#pragma once

#include <array>

#include "text/conversation.h"

namespace finetune::chat {

// Where data keeps a turn's reasoning. The first is the one that most templates read.
inline constexpr std::array kReasoningKeys = {"reasoning_content", "reasoning", "thinking"};

// Appends the turn in OpenAI's form, from any layout that we know.
void add_turn(const OrderedJson& turn, Conversation& conversation);

}  // namespace finetune::chat
