#include <numeric>

#include "ops/recurrence.h"

namespace finetune::ops {
namespace {

using kernels::DeltaChunk;
constexpr int64_t kNoToken = kernels::Convolution::kNoToken;

std::vector<int64_t> first_tokens(const TokenTree& tree) {
  std::vector<int64_t> firsts(tree.lengths.size() + 1);
  std::inclusive_scan(tree.lengths.begin(), tree.lengths.end(), firsts.begin() + 1);
  return firsts;
}

int64_t parent_of(const TokenTree& tree, size_t node) { return tree.parents.empty() ? -1 : tree.parents[node]; }

// A slot's history is a ring of its latest inputs.
int64_t history_row(int64_t taps, int64_t slot, int64_t position) {
  return count_history_rows(taps, slot) + (position % (taps - 1));
}

// A token's inputs are those of the token before, moved on by one tap.
std::vector<int64_t> list_inputs(const TokenTree& tree, const TokenOrder::Continued& continued, int64_t taps) {
  const std::vector<int64_t> firsts = first_tokens(tree);
  std::vector<int64_t> inputs(firsts.back() * taps, kNoToken);
  for (size_t node = 0; node < tree.lengths.size(); ++node) {
    const int64_t parent = parent_of(tree, node);
    const int64_t position = continued.slots.empty() ? 0 : continued.positions[firsts[node]];
    for (int64_t back = 1; back <= std::min(taps - 1, position); ++back) {
      inputs[((firsts[node] + 1) * taps) - 1 - back] =
          kernels::Convolution::history_row(history_row(taps, continued.slots[node], position - back));
    }
    for (int64_t token = firsts[node], before = parent < 0 ? kNoToken : firsts[parent + 1] - 1;
         token < firsts[node + 1]; before = token++) {
      if (before != kNoToken)
        std::copy_n(inputs.begin() + (before * taps) + 1, taps - 1, inputs.begin() + (token * taps));
      inputs[((token + 1) * taps) - 1] = token;
    }
  }
  return inputs;
}

// Returns the offsets, and the readers.
std::pair<std::vector<int64_t>, std::vector<int64_t>> list_readers(const std::vector<int64_t>& inputs, int64_t tokens) {
  std::vector<int64_t> offsets(tokens + 1);
  for (const int64_t input : inputs) {
    if (input >= 0) ++offsets[input];
  }
  std::inclusive_scan(offsets.begin(), offsets.end(), offsets.begin());
  std::vector<int64_t> readers(offsets.back());
  for (int64_t place = std::ssize(inputs); place-- > 0;) {
    if (inputs[place] >= 0) readers[--offsets[inputs[place]]] = place;
  }
  return {offsets, readers};
}

// By tree.
std::vector<std::vector<DeltaChunk>> cut_into_chunks(const TokenTree& tree) {
  const std::vector<int64_t> firsts = first_tokens(tree);
  std::vector<bool> has_children(tree.lengths.size());
  for (const int64_t parent : tree.parents) {
    if (parent >= 0) has_children[parent] = true;
  }
  std::vector<std::vector<DeltaChunk>> trees;
  std::vector<size_t> tree_of;
  std::vector<int64_t> final_states;
  int64_t states = 0;
  for (size_t node = 0; node < tree.lengths.size(); ++node) {
    const int64_t parent = parent_of(tree, node);
    tree_of.push_back(parent < 0 ? trees.size() : tree_of[parent]);
    if (parent < 0) trees.emplace_back();
    int64_t state = parent < 0 ? DeltaChunk::kNoState : final_states[parent];
    for_chunks(tree.lengths[node], kernels::kChunkTokens, [&](RowRange part) {
      const bool ends = part.end() == tree.lengths[node];
      const bool reads_first = part.first > 0 || node == 0 || parent_of(tree, node - 1) != parent;
      const int64_t before = std::exchange(state, !ends || has_children[node] ? states++ : DeltaChunk::kNoState);
      trees[tree_of[node]].push_back({firsts[node] + part.first, part.count, before, state,
                                      (part.first == 0 ? DeltaChunk::kStarts : 0) | (ends ? DeltaChunk::kEnds : 0) |
                                          (reads_first ? DeltaChunk::kFirstReader : 0)});
    });
    final_states.push_back(state);
  }
  ensure(states <= firsts.back() / kShortestRecurrentPrefix, "no shared prefix is too short for a state of its own");
  return trees;
}

// Takes room for `most` values, which are made of int64.
template <typename Value>
Tensor place(const std::vector<Value>& values, int64_t most, Arena& arena) {
  constexpr int64_t kIntegers = sizeof(Value) / 8;
  Tensor placed = arena.take({most * kIntegers}, at::kLong);
  const std::span integers(reinterpret_cast<const int64_t*>(values.data()), values.size() * kIntegers);
  if (!placed.is_meta() && !values.empty())
    copy(upload(integers, arena.device()), placed.narrow(0, 0, std::ssize(integers)));
  return placed;
}

}  // namespace

TokenOrder::TokenOrder(const TokenTree& tree, const Continued& continued, int64_t taps, Arena& arena)
    : rows(std::ssize(tree.lengths)) {
  const std::vector<int64_t> firsts = first_tokens(tree);
  const int64_t tokens = firsts.back();
  const std::vector<int64_t> all_inputs = list_inputs(tree, continued, taps);
  const auto [all_offsets, all_readers] = list_readers(all_inputs, tokens);
  inputs = place(all_inputs, tokens * taps, arena).view({tokens, taps});
  offsets = place(all_offsets, tokens + 1, arena);
  readers = place(all_readers, tokens * taps, arena);

  std::vector<int64_t> stored(tokens);
  for (size_t row = 0; row < continued.slots.size(); ++row) {
    sequences.push_back({firsts[row], tree.lengths[row], continued.slots[row], continued.positions[firsts[row]]});
    for (int64_t token = std::max(firsts[row], firsts[row + 1] - taps + 1); token < firsts[row + 1]; ++token)
      stored[token] = history_row(taps, continued.slots[row], continued.positions[token]);
  }
  history_rows = place(stored, tokens, arena);
  placed_sequences = place(sequences, tokens, arena);

  std::vector<int64_t> trees = {0};
  for (const std::vector<DeltaChunk>& own : cut_into_chunks(tree)) {
    chunks.insert(chunks.end(), own.begin(), own.end());
    trees.push_back(std::ssize(chunks));
  }
  tree_count = std::ssize(trees) - 1;
  placed_chunks = place(chunks, tokens, arena);
  placed_trees = place(trees, tokens + 1, arena);
}

}  // namespace finetune::ops
