#include "data/picture_tokens.h"

namespace finetune {
namespace {

// A token's id is the complement of 31 bits: half of the key, by turns, and a flag on the first token of a grid's line.
constexpr int kHalfKeyBits = kViewKeyBits / 2;
constexpr uint32_t kStartsLine = 1U << kHalfKeyBits;

uint32_t bits_of(int32_t id) { return ~static_cast<uint32_t>(id); }

}  // namespace

void ViewTokens::write(std::span<int32_t> ids) const {
  for (int64_t i = 0; i < count; ++i) {
    const auto half = static_cast<uint32_t>((i % 2 == 0 ? key : key >> kHalfKeyBits) % kStartsLine);
    ids[first + i] = static_cast<int32_t>(~(half | (i % columns == 0 ? kStartsLine : 0)));
  }
}

std::vector<ViewTokens> find_views(std::span<const int32_t> ids) {
  std::vector<ViewTokens> views;
  for (auto end = ids.begin();;) {
    const auto first = std::find_if(end, ids.end(), is_picture_token);
    end = std::find_if_not(first, ids.end(), is_picture_token);
    if (end - first < 2) return views;
    const auto second_line = std::find_if(first + 1, end, [](int32_t id) { return bits_of(id) >= kStartsLine; });
    const ViewKey key = (bits_of(first[0]) % kStartsLine) | (ViewKey{bits_of(first[1]) % kStartsLine} << kHalfKeyBits);
    views.push_back({key, first - ids.begin(), end - first, second_line - first});
  }
}

int64_t without_cut_view(std::span<const int32_t> ids, int64_t length) {
  while (length > 0 && length < std::ssize(ids) && is_picture_token(ids[length]) && is_picture_token(ids[length - 1]))
    --length;
  return length;
}

}  // namespace finetune
