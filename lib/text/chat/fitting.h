#pragma once

#include "text/chat/format.h"

namespace finetune::chat {

// Changes the conversation so that the template loses and doubles as little of it as can be, and remarks on the rest.
Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning);

}  // namespace finetune::chat
