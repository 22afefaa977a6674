#pragma once

#include "text/chat/format.h"

namespace finetune::chat {

// A part of a conversation that does not reach the text. Templates pass over what they do not know without a word.
struct Omission {
  enum class Kind { Content, InlineReasoning, KeyedReasoning, Call, Arguments, Key, Tools, Unknown };

  Kind kind;
  size_t turn = 0;
  std::string name;  // the role, the function or the key
};

std::vector<Omission> find_omissions(const Format& format, const Conversation& conversation);

[[noreturn]] void refuse_omission(const Format& format, const Omission& omission);

// On the omissions, and on the roles and variables that the template does not know.
std::vector<Remark> remarks_on(const Format& format, const Conversation& conversation,
                               const std::vector<Omission>& omissions);

}  // namespace finetune::chat
