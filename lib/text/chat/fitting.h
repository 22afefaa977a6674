#pragma once

#include "text/chat/format.h"

namespace finetune::chat {

// Changes the conversation so that the template loses and doubles as little of it as can be, and remarks on the rest.
// A loss that matters is an InputError: more do if the conversation is `learned` than if it is a prompt.
Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning, bool learned);

}  // namespace finetune::chat
