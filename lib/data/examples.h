#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace finetune {

constexpr int32_t kNoLabel = -100;

// One row as the model sees it. Labels are unshifted, and at least one after the first position is not kNoLabel.
struct Example {
  std::span<const int32_t> input_ids;
  std::span<const int32_t> labels;
};

// A preference pair is one row of two examples: the chosen answer, then the rejected. Any other example is a row.
enum class Role : int32_t { Answer, Chosen, Rejected, Desirable, Undesirable };

// Where a row stands in the data files.
struct RowOrigin {
  std::string_view file;
  std::string_view unit;  // what `line` counts: "line", or "row" in a format that has no lines
  int64_t line = 0;       // from 1
  int64_t index = 0;      // among the file's rows, from 0. One line of JSON may hold several rows
};

// What is known of an example besides its tokens.
struct Tag {
  Role role = Role::Answer;
  int32_t dataset = 0;    // its place in the config's `datasets`, from 1; 0 without a mixture
  std::string_view text;  // a class label, a pair's margin, or for rewards a serialised PromptRow
  uint64_t row_hash = 0;  // of the row's cells; 0 if only its tokens identify the row
  RowOrigin origin;       // no part of the row's identity
};

using RowList = std::vector<int64_t>;  // indices of examples; a pair is listed by its first example

// Tokenised rows, in order. Cheap to copy.
class Examples {
 public:
  struct StoredTag {
    int64_t text_end;
    Role role;
    int32_t dataset;
  };
  struct StoredOrigin {
    int64_t name;  // where in `names` the file's name starts. The unit follows, and each ends with a zero
    int64_t line;
    int64_t index;
  };
  struct Arrays {
    std::span<const int64_t> ends;         // [examples]: where each ends in the ids and the labels
    std::span<const uint64_t> row_hashes;  // [examples]
    std::span<const int32_t> input_ids;
    std::span<const int32_t> labels;
    std::span<const StoredTag> tags;        // empty if every tag is the default, apart from its hash and its origin
    std::span<const StoredOrigin> origins;  // empty if no example comes from a file
    std::span<const char> texts;
    std::span<const char> names;
  };

  Examples() = default;
  // `owner` keeps the arrays alive.
  Examples(Arrays arrays, std::shared_ptr<const void> owner) : arrays_(arrays), owner_(std::move(owner)) {}

  int64_t size() const { return std::ssize(arrays_.ends); }
  int64_t tokens() const { return std::ssize(arrays_.input_ids); }
  Example operator[](int64_t index) const;
  Tag tag(int64_t index) const;
  bool is_pair(int64_t row) const { return tag(row).role == Role::Chosen; }
  RowList rows() const;
  int64_t count_rows() const { return std::ssize(rows()); }
  // The examples of those rows: two for each pair.
  RowList members(std::span<const int64_t> rows) const;
  Examples select(std::span<const int64_t> rows) const;
  Examples first_rows(std::optional<int64_t> limit) const;
  const Arrays& arrays() const { return arrays_; }
  // A hash of the ids, labels and tags in order, whatever file they came from.
  std::string fingerprint() const;

 private:
  Arrays arrays_;
  std::shared_ptr<const void> owner_;
};

class ExamplesBuilder {
 public:
  void add(const Example& example, const Tag& tag = {});
  Examples finish() &&;

 private:
  std::vector<int64_t> ends_;
  std::vector<uint64_t> row_hashes_;
  std::vector<int32_t> input_ids_;
  std::vector<int32_t> labels_;
  std::vector<Examples::StoredTag> tags_;
  std::vector<Examples::StoredOrigin> origins_;
  std::string texts_;
  std::string names_;
  std::map<std::string, int64_t, std::less<>> name_starts_;  // by file
};

// How many tokens all rows start with, stopping before any position that predicts a label.
int64_t common_prefix_length(const Examples& examples);

int64_t count_labels(const Example& example);
int64_t longest_row(const Examples& examples);

template <typename T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace finetune
