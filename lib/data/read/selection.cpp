#include "data/read/selection.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/files.h"
#include "base/regex.h"

namespace finetune {

// Percentages go to the nearest row, and halves to the even side, as in the datasets library.
std::pair<int64_t, int64_t> Slice::within(int64_t rows) const {
  const auto place = [&](End own) {
    const int64_t row = own.percent ? std::llrint(static_cast<double>(own.value * rows) / 100) : own.value;
    return std::clamp<int64_t>(row < 0 ? rows + row : row, 0, rows);
  };
  return {place(start), place(end)};
}

Selection parse_selection(const std::string& value) {
  const size_t mark = value.rfind('#');
  std::error_code unknown;
  if (mark == std::string::npos || fs::exists(value, unknown)) return {value};
  const std::string part = value.substr(mark + 1);
  const size_t bracket = std::min(part.find('['), part.size());
  Selection selection{value.substr(0, mark), part.substr(0, bracket), {part.substr(bracket)}};
  static const Regex kSplit(R"(\w*)");
  static const Regex kSlice(R"((?:\[(?:-?\d{1,9}%?)?:(?:-?\d{1,9}%?)?\])?)");
  if (!kSplit.matches_whole(selection.split)) return {value};  // a glob, or a file that is missing
  Slice& slice = selection.slice;
  if (!kSlice.matches_whole(slice.text)) {
    if (!slice.text.ends_with(']')) return {value};
    throw ConfigError("{}: {} is no range of rows. Write it like [:1000], [10%:] or [-50:].", value, slice.text);
  }
  if (slice.text.empty()) return selection;
  const auto read = [](const std::string& text, Slice::End& end) {
    if (!text.empty()) end = {std::stoll(text), text.ends_with('%')};
  };
  const size_t colon = slice.text.find(':');
  read(slice.text.substr(1, colon - 1), slice.start);
  read(slice.text.substr(colon + 1, slice.text.size() - colon - 2), slice.end);
  return selection;
}

}  // namespace finetune
