#pragma once

#include "ops/attention_methods.h"

// Attention by batched matmuls and a softmax. A call's queries are cut into equal chunks that pay no heed to the ends
// of rows, and each chunk meets the run of keys that any of its queries sees. So the launches go with the tokens, not
// with the rows, and the matmuls have few shapes.
namespace finetune::ops::plain_attention {

// The queries in a chunk, for a call of that size.
int64_t chunk_for(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key);
// A bound on the memory of one chunk's scores, for calls of up to that size.
int64_t scores_bytes(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key);
// What a call pads its queries and keys by, at most.
int64_t most_padding(const AttentionSetup& setup, int64_t tokens);

Attended forward(const AttentionRows& rows, const Heads& in, const AttentionStyle& style);
Heads backward(const AttentionRows& rows, const Heads& in, const AttentionStyle& style, const Attended& result,
               const Tensor& d_out);

}  // namespace finetune::ops::plain_attention
