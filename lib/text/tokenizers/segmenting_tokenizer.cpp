#include "text/tokenizers/segmenting_tokenizer.h"

#include "base/sha256.h"
#include "base/unicode.h"
#include "text/tokenizer_files.h"

namespace finetune::tokenizers {
namespace {

size_t edge(size_t node, char byte) { return node * 256 + static_cast<uint8_t>(byte); }

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && unicode::is_word(unicode::last(before).code)) ||
         (!after.empty() && unicode::is_word(unicode::first(after).code));
}

}  // namespace

void AddedTokenFinder::add(AddedToken token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  size_t node = 0;
  for (const char byte : token.content)
    node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  tokens_.try_emplace(node, std::move(token));
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text) const {
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(edge(node, byte));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto ending = tokens_.find(node); ending != tokens_.end()) longest = &ending->second;
  }
  return longest;
}

std::vector<Segment> AddedTokenFinder::split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const Span match{at, at + token->content.size()};
    at = match.end;
    std::string_view before = text.substr(0, match.begin);
    std::string_view after = text.substr(match.end);
    if (token->single_word && touches_word(before, after)) continue;
    if (token->lstrip) before = unicode::strip_right(before, unicode::is_white_space);
    if (token->rstrip) after = unicode::strip_left(after, unicode::is_white_space);
    if (done < before.size()) segments.push_back({{done, before.size()}, std::nullopt});
    segments.push_back({match, token->id});
    done = text.size() - after.size();
  }
  if (done < text.size()) segments.push_back({{done, text.size()}, std::nullopt});
  return segments;
}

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
  if (const size_t valid = unicode::valid_bytes(text); valid < text.size())
    throw InputError("The text is not UTF-8 at byte {}. Save it as UTF-8.", valid + 1);
  std::vector<std::pair<Segment, size_t>> segments;
  for (const Segment& segment : finder_.split(text)) {
    segments.emplace_back(segment, ids.size());
    if (segment.id) {
      ids.push_back(*segment.id);
    } else {
      encode_segment(segment.bytes.of(text), segment.bytes.begin == 0, ids);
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

// Advances the cursor to the end of `start`, a prefix of the segment. Returns how many of the segment's tokens end
// within the prefix, and how many begin there. Normalizers shift offsets, so the prefix is measured by encoding: only
// the new bytes are encoded, after some old bytes as context, and the context's width is subtracted.
Span SegmentingTokenizer::count_tokens(Cursor& cursor, std::string_view start, bool opens_text,
                                       std::span<const int32_t> segment_ids) const {
  constexpr size_t kContextBytes = 64;
  const size_t from = utf8_prefix(start, cursor.bytes - std::min(cursor.bytes, kContextBytes)).size();
  cursor.width +=
      width_of(start.substr(from), opens_text) - width_of(start.substr(from, cursor.bytes - from), opens_text);
  cursor.bytes = start.size();
  while (cursor.tokens < segment_ids.size() && cursor.covered < cursor.width)
    cursor.covered += width(segment_ids[cursor.tokens++]);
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

namespace finetune {

std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder) {
  const tokenizers::Settings settings(folder);
  if (const fs::path path = folder / "tokenizer.json"; fs::exists(path))
    return read_tokenizer_json(read_tokenizer_file(path), path, settings);
  if (const fs::path path = folder / "tokenizer.model"; fs::exists(path))
    return read_sentencepiece(read_tokenizer_file(path), path, settings);
  throw InputError("{}: has neither tokenizer.json nor tokenizer.model. Copy the model's tokenizer files there.",
                   folder.string());
}

}  // namespace finetune
