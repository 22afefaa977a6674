#include "score/text_scores.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>

#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

// Python's str.split also takes the four separator characters for white space.
std::u32string without_spaces(std::string_view text) {
  std::u32string codes = unicode::codes_of(text);
  std::erase_if(codes, [](char32_t code) { return unicode::is_white_space(code) || (code >= 0x1C && code <= 0x1F); });
  return codes;
}

// How many of the response's n-grams the expected text has too, each at most as often as there.
int64_t count_common_ngrams(std::u32string_view expected, std::u32string_view response, size_t n) {
  std::unordered_map<std::u32string_view, int64_t> left;
  for (size_t i = 0; i + n <= expected.size(); ++i) ++left[expected.substr(i, n)];
  int64_t common = 0;
  for (size_t i = 0; i + n <= response.size(); ++i) common += left[response.substr(i, n)]-- > 0 ? 1 : 0;
  return common;
}

// Python lower-cases U+0130 to an i and a combining dot, which then ends the word.
std::vector<std::string> rouge_words(std::string_view text) {
  std::string plain;
  for (const char32_t code : unicode::codes_of(text)) {
    const char32_t lower = unicode::to_lower(code);
    const bool kept = (lower >= 'a' && lower <= 'z') || (lower >= '0' && lower <= '9');
    plain += code == U'\u0130' ? "i " : std::string(1, kept ? static_cast<char>(lower) : ' ');
  }
  std::vector<std::string> words = split(plain, ' ');
  std::erase(words, "");
  return words;
}

// The longest common subsequence. `above` has its length for the words before `word` and each prefix of `others`, and
// the result has the lengths with `word` added.
template <typename Word>
std::vector<int32_t> extend_lengths(const std::vector<int32_t>& above, const Word& word,
                                    const std::vector<Word>& others) {
  std::vector<int32_t> row(others.size() + 1);
  for (size_t j = 0; j < others.size(); ++j)
    row[j + 1] = word == others[j] ? above[j] + 1 : std::max(above[j + 1], row[j]);
  return row;
}

// Scripts from Thai on may have no spaces between words, and so go by character.
std::vector<std::string_view> split_for_difference(std::string_view text) {
  constexpr char32_t kFirstThai = 0x0E00;
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const std::string_view rest =
        unicode::strip_left(text, [](char32_t code) { return code < kFirstThai && unicode::is_word(code); });
    pieces.push_back(text.substr(0, std::max(text.size() - rest.size(), unicode::first(text).size)));
    text.remove_prefix(pieces.back().size());
  }
  return pieces;
}

// The pieces come from the text's end to its start.
void prepend(std::vector<Passage>& passages, std::string_view piece, bool differs) {
  if (passages.empty() || passages.front().differs != differs) passages.insert(passages.begin(), {"", differs});
  passages.front().text = {piece.data(), piece.size() + passages.front().text.size()};
}

}  // namespace

double chrf(std::string_view expected, std::string_view response) {
  constexpr size_t kLongestNgram = 6;
  constexpr double kBetaSquared = 4;  // recall weighs twice as much as precision
  const std::u32string wanted = without_spaces(expected);
  const std::u32string given = without_spaces(response);
  const size_t orders = std::min({kLongestNgram, wanted.size(), given.size()});
  double precision = 0;
  double recall = 0;
  for (size_t n = 1; n <= orders; ++n) {
    const auto common = static_cast<double>(count_common_ngrams(wanted, given, n));
    precision += common / static_cast<double>(given.size() - n + 1);
    recall += common / static_cast<double>(wanted.size() - n + 1);
  }
  if (precision == 0) return 0;
  return (1 + kBetaSquared) * precision * recall / ((kBetaSquared * precision) + recall) / static_cast<double>(orders);
}

double rouge_l(std::string_view expected, std::string_view response) {
  const std::vector<std::string> wanted = rouge_words(expected);
  const std::vector<std::string> given = rouge_words(response);
  std::vector<int32_t> lengths(given.size() + 1);
  for (const std::string& word : wanted) lengths = extend_lengths(lengths, word, given);
  return lengths.back() == 0 ? 0 : 2.0 * lengths.back() / static_cast<double>(wanted.size() + given.size());
}

Difference find_difference(std::string_view expected, std::string_view response) {
  const std::vector<std::string_view> wanted = split_for_difference(expected);
  const std::vector<std::string_view> given = split_for_difference(response);
  std::vector lengths(1, std::vector<int32_t>(given.size() + 1));
  for (const std::string_view word : wanted) lengths.push_back(extend_lengths(lengths.back(), word, given));
  Difference difference;
  for (size_t i = wanted.size(), j = given.size(); i > 0 || j > 0;) {
    // Leaving a piece out comes first wherever that costs nothing, so that the earliest pieces are the ones that match.
    if (j > 0 && lengths[i][j - 1] == lengths[i][j]) {
      prepend(difference.response, given[--j], true);
    } else if (lengths[i - 1][j] == lengths[i][j]) {
      prepend(difference.expected, wanted[--i], true);
    } else {
      prepend(difference.response, given[--j], false);
      prepend(difference.expected, wanted[--i], false);
    }
  }
  return difference;
}

}  // namespace finetune
