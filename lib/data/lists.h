#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

// Python's range, list comprehensions and extend, for vectors.
namespace finetune {

// 0 to size - 1.
inline std::vector<int64_t> ascending(int64_t size) {
  std::vector<int64_t> values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

template <typename Range, typename Function>
auto transformed(const Range& items, Function function) {
  std::vector<std::decay_t<std::invoke_result_t<Function&, decltype(*std::begin(items))>>> results;
  results.reserve(std::size(items));
  for (const auto& item : items) results.push_back(std::invoke(function, item));
  return results;
}

template <typename T, typename Predicate>
std::vector<T> filtered(const std::vector<T>& items, Predicate keeps) {
  std::vector<T> kept;
  std::ranges::copy_if(items, std::back_inserter(kept), keeps);
  return kept;
}

template <typename T, typename Range>
void extend(std::vector<T>& items, const Range& more) {
  items.insert(items.end(), std::begin(more), std::end(more));
}

}  // namespace finetune
