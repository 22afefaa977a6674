#include "dist/supervise/activity.h"

namespace finetune {
namespace {

int64_t count(const std::map<int, int64_t>& by_peer, int peer) {
  const auto found = by_peer.find(peer);
  return found == by_peer.end() ? 0 : found->second;
}

bool holds_up(const std::vector<Activity>& ranks, int rank, int other) {
  if (ranks[rank].finished) return false;
  return ranks[other].finished || owes_data(ranks, rank, other) ||
         count(ranks[rank].receives, other) < count(ranks[other].sends, rank);
}

}  // namespace

bool owes_data(const std::vector<Activity>& ranks, int rank, int other) {
  return ranks[rank].collectives < ranks[other].collectives ||
         count(ranks[rank].sends, other) < count(ranks[other].receives, rank);
}

std::vector<int> laggards(const std::vector<Activity>& ranks) {
  const int size = static_cast<int>(ranks.size());
  std::vector<int> awaited;
  std::vector<int> causes;
  for (int rank = 0; rank < size; ++rank) {
    bool is_awaited = false;
    bool waits = false;
    for (int other = 0; other < size; ++other) {
      is_awaited |= holds_up(ranks, rank, other);
      waits |= holds_up(ranks, other, rank);
    }
    if (is_awaited) awaited.push_back(rank);
    if (is_awaited && !waits) causes.push_back(rank);
  }
  return causes.empty() ? awaited : causes;
}

}  // namespace finetune
