#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

// PATH#SPLIT[START:END] names a part of some data, in the datasets library's notation.
namespace finetune {

// Python's slice, with ends that may be percentages.
struct Slice {
  struct End {
    int64_t value;
    bool percent;
  };

  // The first row, and the one after the last.
  std::pair<int64_t, int64_t> within(int64_t rows) const;

  std::string text;  // as written; empty for all rows
  End start{0, false};
  End end{100, true};
};

struct Selection {
  std::string path;
  std::string split;  // empty: any
  Slice slice;
};

// A file or folder that exists is taken as it is named, # and all.
Selection parse_selection(const std::string& value);

}  // namespace finetune
