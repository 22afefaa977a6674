#pragma once

#include "serve/served_model.h"

// A prompt must leave its answer room. These throw a Refusal where it does not.
namespace finetune {

// Whether the run's config cuts a long text to fit.
bool cuts_text(const ServedModel& model, const Prompter& prompter);

// Refuses what surely has too many tokens, before any template or tokenizer sees it. `name` is for messages.
// The prompt may hold `copies` of what is given.
void check_before_tokenising(const ServedModel& model, const OrderedJson& given, const std::string& name,
                             bool text_is_cut = false, size_t copies = 1);

// Without `max_tokens`, the answer gets the run's, or all the room.
Generator::Request make_request(const ServedModel& model, TokenIds prompt, std::optional<int64_t> max_tokens,
                                const Sampling& sampling, uint64_t seed);

}  // namespace finetune
