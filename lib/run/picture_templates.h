#pragma once

#include "data/encode/encoder.h"

// Jinja by which an export's chat template puts a request's pictures where training did.
namespace finetune {

constexpr std::string_view kTextOfTurn = "turn.text";

// Statements that set `turn.parts` from a user's message. `filled` is the prompt template around kTextOfTurn. As in
// training, the pictures stand at its <image> marks, or else before it.
std::string parts_around_text(const std::string& filled);

// llama.cpp gives a template no part for a picture, but a marker in the text, such as <__media__>. It also leaves out
// the newlines that a processor puts around a picture. Returns a template that makes up for both, or no value if
// `source` needs no help.
std::optional<std::string> with_media_markers(const std::string& source, const Recipe& recipe);

}  // namespace finetune
