#include "text/tokenizers/bpe.h"

#include <queue>

#include "base/unicode.h"
#include "text/tokenizers/pipeline.h"

namespace finetune::tokenizers {
namespace {

constexpr std::string_view kSpace = "▁";
constexpr size_t kMaxUnusedIds = 1 << 16;

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

void check_options(const Json& model) {
  if (const Json& type = member(model, "type"); !type.is_null() && type != "BPE") refuse_step("model", model);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = member(model, option);
    const bool off = value.is_null() || value == 0 || (value.is_string() && value.get<std::string>().empty());
    if (!off) throw InputError("the BPE option \"{}\" is not supported", option);
  }
}

// Written as "a b" or as ["a", "b"].
std::pair<std::string_view, std::string_view> read_pair(const Json& merge) {
  if (!merge.is_string()) return {merge.at(0).get_ref<const std::string&>(), merge.at(1).get_ref<const std::string&>()};
  const std::string_view both = merge.get_ref<const std::string&>();
  const size_t space = both.find(' ');
  if (space == std::string_view::npos) throw InputError("the merge \"{}\" is not two tokens", both);
  return {both.substr(0, space), both.substr(space + 1)};
}

}  // namespace

Bpe::Bpe(const Json& model)
    : fuse_unknown_(member(model, "fuse_unk") == true), ignore_merges_(member(model, "ignore_merges") == true) {
  check_options(model);
  read_vocabulary(model.at("vocab"));
  if (const Json& unknown = member(model, "unk_token"); !unknown.is_null())
    unknown_id_ = id_of(unknown.get<std::string>());
  if (member(model, "byte_fallback") == true) {
    for (int byte = 0; byte < 256; ++byte) fallback_ids_[byte] = id_of(fmt::format("<0x{:02X}>", byte));
  }
  if (id_of(kSpace)) {
    for (int byte = 0; byte < 128; ++byte)
      never_joins_space_[byte] = ids_.contains(std::string(1, static_cast<char>(byte)));
  }
  read_merges(model.at("merges"));
}

void Bpe::read_vocabulary(const Json& vocabulary) {
  const auto& entries = vocabulary.get_ref<const Json::object_t&>();
  size_t count = 0;
  for (const auto& [token, id] : entries) {
    if (!id.is_number_unsigned() || id.get<size_t>() >= entries.size() + kMaxUnusedIds)
      throw InputError("the id {} of the token \"{}\" is out of range", id.dump(), token);
    count = std::max(count, id.get<size_t>() + 1);
  }
  tokens_.resize(count);
  ids_.reserve(entries.size());
  for (const auto& [token, id] : entries) {
    std::string& slot = tokens_[id.get<size_t>()];
    if (!slot.empty()) throw InputError(R"(the tokens "{}" and "{}" have the same id)", slot, token);
    slot = token;
    ids_.emplace(slot, id.get<int32_t>());
  }
}

void Bpe::read_merges(const Json& merges) {
  merges_.reserve(merges.size());
  uint32_t rank = 0;
  std::string joined;
  const auto required_id = [&](std::string_view token) {
    if (const auto id = id_of(token)) return *id;
    throw InputError("a merge needs the token \"{}\", which the vocabulary lacks", token);
  };
  for (const Json& merge : merges.get_ref<const Json::array_t&>()) {
    const auto [left, right] = read_pair(merge);
    joined.assign(left).append(right);
    merges_[pair_key(required_id(left), required_id(right))] = {rank++, required_id(joined)};
    if (!left.empty() && right.starts_with(kSpace)) never_joins_space_.reset(static_cast<uint8_t>(left.back()));
  }
}

std::optional<int32_t> Bpe::id_of(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (const auto whole = ignore_merges_ ? id_of(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  while (!word.empty()) {
    const std::string_view part = word.substr(0, independent_prefix(word));
    if (const auto* known = cache_.find(part)) {
      ids.insert(ids.end(), known->begin(), known->end());
    } else {
      const std::vector<int32_t> merged = merge(spell(part));
      cache_.offer(part, merged);
      ids.insert(ids.end(), merged.begin(), merged.end());
    }
    word.remove_prefix(part.size());
  }
}

// Metaspace makes a whole text one word. Cutting where no merge can cross gives parts that recur and can be cached.
size_t Bpe::independent_prefix(std::string_view word) const {
  if (never_joins_space_.none()) return word.size();
  for (size_t at = word.find(kSpace, 1); at != std::string_view::npos; at = word.find(kSpace, at + 1)) {
    if (never_joins_space_[static_cast<uint8_t>(word[at - 1])]) return at;
  }
  return word.size();
}

// The word's first symbols, before any merge. As in the tokenizers library, a character with no token, no byte fallback
// and no unknown token is dropped, and an unknown token is held back while byte-fallback characters follow.
std::vector<int32_t> Bpe::spell(std::string_view word) const {
  const auto has_fallback = [&](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)].has_value(); };
  std::vector<int32_t> symbols;
  symbols.reserve(word.size());
  std::optional<int32_t> waiting;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, unicode::first(word).size);
    word.remove_prefix(character.size());
    const auto id = id_of(character);
    if (!id && std::ranges::all_of(character, has_fallback)) {
      for (const char byte : character) symbols.push_back(fallback_ids_[static_cast<uint8_t>(byte)].value());
      continue;
    }
    if (waiting && (id || !fuse_unknown_)) symbols.push_back(*waiting);
    if (id) symbols.push_back(*id);
    waiting = id ? std::nullopt : unknown_id_;
  }
  if (waiting) symbols.push_back(*waiting);
  return symbols;
}

// O(n log n): the symbols form a linked list, and a heap holds the possible merges by rank, then position.
std::vector<int32_t> Bpe::merge(std::vector<int32_t> symbols) const {
  constexpr int32_t kGone = -1;
  struct Links {
    int64_t previous;
    int64_t next;
  };
  const int64_t count = std::ssize(symbols);
  std::vector<Links> links(count);
  for (int64_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  using Candidate = std::tuple<uint32_t, int64_t, int32_t>;  // rank, position, merged id
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](int64_t at) -> const Merge* {
    if (at < 0 || symbols[at] == kGone || links[at].next >= count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[at], symbols[links[at].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto propose = [&](int64_t at) {
    if (const Merge* found = merge_at(at)) candidates.emplace(found->rank, at, found->id);
  };
  for (int64_t at = 0; at < count; ++at) propose(at);

  while (!candidates.empty()) {
    const auto [rank, at, id] = candidates.top();
    candidates.pop();
    if (const Merge* current = merge_at(at); current == nullptr || current->id != id) continue;
    const int64_t right = links[at].next;
    symbols[at] = id;
    symbols[right] = kGone;
    links[at].next = links[right].next;
    if (links[at].next < count) links[links[at].next].previous = at;
    propose(links[at].previous);
    propose(at);
  }
  std::erase(symbols, kGone);
  return symbols;
}

}  // namespace finetune::tokenizers
