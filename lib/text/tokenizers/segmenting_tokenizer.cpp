#include "text/tokenizers/segmenting_tokenizer.h"

#include "base/error.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "text/tokenizers/settings.h"

namespace finetune::tokenizers {

void SegmentingTokenizer::add_token(const AddedToken& token) {
  added_.try_emplace(token.id, token);
  added_ids_.try_emplace(token.content, token.id);
  if (!token.normalized) finder_.add(token);
}

void SegmentingTokenizer::surround(std::vector<int32_t> before, std::vector<int32_t> after) {
  before_ = std::move(before);
  after_ = std::move(after);
}

void SegmentingTokenizer::identify(const Settings& settings, std::string_view file_content,
                                   std::optional<int32_t> own_eos_id) {
  eos_id_ = named_id(settings, "eos_token");
  if (!eos_id_) eos_id_ = model_eos_id(settings.folder);
  if (!eos_id_) eos_id_ = own_eos_id;

  Sha256 hash;
  hash.add("tokenizer 1\n").add(file_content).add(settings.config.dump());
  hash.add(Json::array({before_, after_, eos_id_.value_or(-1)}).dump());
  for (const AddedToken& token : settings.added_tokens) hash.add(Json::array({token.id, token.content}).dump());
  fingerprint_ = hash.finish();
}

const AddedToken* SegmentingTokenizer::added_token(int32_t id) const {
  const auto found = added_.find(id);
  return found == added_.end() ? nullptr : &found->second;
}

std::optional<int32_t> SegmentingTokenizer::id_of(const std::string& token) const {
  const auto found = added_ids_.find(token);
  return found == added_ids_.end() ? vocabulary_id(token) : found->second;
}

std::optional<int32_t> SegmentingTokenizer::named_id(const Settings& settings, const std::string& name) const {
  const auto named = settings.named_tokens.find(name);
  if (named == settings.named_tokens.end()) return std::nullopt;
  if (const auto id = id_of(named->second)) return id;
  throw InputError("{}: the {} \"{}\" is not in the tokenizer's vocabulary. Correct it in tokenizer_config.json.",
                   settings.folder.string(), name, named->second);
}

bool SegmentingTokenizer::is_special(int32_t id) const {
  const AddedToken* token = added_token(id);
  return token != nullptr && token->special;
}

std::vector<std::pair<Segment, size_t>> SegmentingTokenizer::encode_segments(std::string_view text,
                                                                             std::vector<int32_t>& ids) const {
  if (const size_t valid = unicode::valid_bytes(text); valid < text.size()) {
    throw InputError("The text is not UTF-8 at byte {}. Save it as UTF-8.", valid + 1);
  }
  std::vector<std::pair<Segment, size_t>> segments;
  for (const Segment& segment : finder_.split(text)) {
    segments.emplace_back(segment, ids.size());
    const auto [begin, end] = segment.bytes;
    if (segment.id) {
      ids.push_back(*segment.id);
    } else {
      encode_segment(text.substr(begin, end - begin), begin == 0, ids);
    }
  }
  return segments;
}

std::vector<int32_t> SegmentingTokenizer::encode(std::string_view text, Specials specials) const {
  std::vector<int32_t> ids;
  if (specials != Specials::Omit) ids = before_;
  encode_segments(text, ids);
  if (specials == Specials::Add) ids.insert(ids.end(), after_.begin(), after_.end());
  return ids;
}

size_t SegmentingTokenizer::width_of(std::string_view text, bool opens_text) const {
  std::vector<int32_t> ids;
  if (!text.empty()) encode_segment(text, opens_text, ids);
  size_t sum = 0;
  for (const int32_t id : ids) sum += width(id);
  return sum;
}

// Moves the cursor on to the end of `start`, a start of its segment, and gives how many of the segment's tokens end
// within that and how many begin there. Normalizers move offsets, so text is measured by encoding it. Only what is new
// is encoded, behind a little of the old, whose width is taken off again.
Span SegmentingTokenizer::count_tokens(Cursor& cursor, std::string_view start, bool opens_text,
                                       std::span<const int32_t> segment_ids) const {
  constexpr size_t kContextBytes = 64;
  const size_t from = utf8_prefix(start, cursor.bytes - std::min(cursor.bytes, kContextBytes)).size();
  cursor.width +=
      width_of(start.substr(from), opens_text) - width_of(start.substr(from, cursor.bytes - from), opens_text);
  cursor.bytes = start.size();
  while (cursor.tokens < segment_ids.size() && cursor.covered < cursor.width) {
    cursor.covered += width(segment_ids[cursor.tokens++]);
  }
  return {cursor.covered > cursor.width ? cursor.tokens - 1 : cursor.tokens, cursor.tokens};
}

std::vector<int32_t> SegmentingTokenizer::encode_spans(std::string_view text, std::span<Span> spans) const {
  std::vector<int32_t> ids;
  const auto segments = encode_segments(text, ids);
  Cursor cursor;
  // The token that an offset falls inside, or an empty span where it falls between two.
  const auto locate = [&](size_t offset) -> Span {
    const auto found =
        std::ranges::partition_point(segments, [&](const auto& s) { return s.first.bytes.end <= offset; });
    if (found == segments.end()) return {ids.size(), ids.size()};
    const auto& [segment, first] = *found;
    const size_t begin = segment.bytes.begin;
    if (offset <= begin) return {first, first};
    if (segment.id) return {first, first + 1};
    const size_t last = found + 1 == segments.end() ? ids.size() : found[1].second;
    if (cursor.segment != begin || cursor.bytes > offset - begin) cursor = {begin};
    const Span count = count_tokens(cursor, text.substr(begin, offset - begin), begin == 0,
                                    std::span(ids).subspan(first, last - first));
    return {first + count.begin, first + count.end};
  };
  for (Span& span : spans) {
    const size_t begin = locate(span.begin).begin;
    span = {begin, span.begin == span.end ? begin : std::max(begin, locate(span.end).end)};
  }
  return ids;
}

std::string SegmentingTokenizer::decode(std::span<const int32_t> ids, bool skip_special) const {
  std::vector<int32_t> kept(ids.begin(), ids.end());
  if (skip_special) std::erase_if(kept, [&](int32_t id) { return is_special(id); });
  return decode_all(kept);
}

}  // namespace finetune::tokenizers
