#pragma once

#include "text/conversation.h"

namespace finetune::chat {

// A list in OpenAI's form, or null.
OrderedJson read_tools(const OrderedJson& given);

// Gives the message `tool_calls` in OpenAI's form, with objects for arguments, if it has calls in any form.
void read_calls(OrderedJson& message, Conversation& conversation);

// What a `function_call` speaker says may start with a thought, which becomes the message's content.
void split_thought_from_calls(const std::string& said, OrderedJson& message);

}  // namespace finetune::chat
