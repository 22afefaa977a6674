#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

// How pictures stand in a row of token ids. Transformers gives every picture the same placeholder id. Here a view's
// tokens are negative ids that spell the view's key, which is a hash of the picture, and the shape of its grid. So
// whatever compares ids, to share a prefix or to recognise a trained row, tells pictures apart too.
namespace finetune {

using ViewKey = uint64_t;
constexpr int kViewKeyBits = 60;

inline bool is_picture_token(int32_t id) { return id < 0; }
inline bool has_pictures(std::span<const int32_t> ids) { return std::ranges::any_of(ids, is_picture_token); }

// A view's tokens in a row of ids, which go through the view's grid line by line.
struct ViewTokens {
  ViewKey key;
  int64_t first;
  int64_t count;  // at least 2
  int64_t columns;

  int64_t end() const { return first + count; }
  void write(std::span<int32_t> ids) const;
};

std::vector<ViewTokens> find_views(std::span<const int32_t> ids);

// The longest prefix of up to `length` tokens that cuts no view.
int64_t without_cut_view(std::span<const int32_t> ids, int64_t length);

}  // namespace finetune
