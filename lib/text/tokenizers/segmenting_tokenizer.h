#pragma once

#include <bitset>
#include <unordered_map>

#include "text/tokenizer.h"
#include "text/tokenizers/settings.h"

namespace finetune::tokenizers {

// An added token, or the plain text between added tokens.
struct Segment {
  Span bytes;  // without the white space that a token absorbed
  std::optional<int32_t> id;
};

// Finds added tokens. The leftmost match wins, and then the longest.
class AddedTokenFinder {
 public:
  void add(AddedToken token);
  std::vector<Segment> split(std::string_view text) const;

 private:
  const AddedToken* longest_at(std::string_view text) const;

  std::bitset<256> first_bytes_;
  std::unordered_map<size_t, size_t> children_;    // a trie: node * 256 + byte gives the next node; the root is 0
  std::unordered_map<size_t, AddedToken> tokens_;  // by the node at which they end
};

// What both file formats share: added tokens are cut out, and the text between them is encoded segment by segment.
class SegmentingTokenizer : public Tokenizer {
 public:
  std::vector<int32_t> encode(std::string_view text, Specials specials) const final;
  std::vector<int32_t> encode_spans(std::string_view text, std::span<Span> spans) const final;
  std::string decode(std::span<const int32_t> ids, bool skip_special) const final;
  bool is_special(int32_t id) const final;
  std::optional<int32_t> eos_id() const final { return eos_id_; }
  std::string fingerprint() const final { return fingerprint_; }

 protected:
  // For constructors, in this order. Tokens that are `normalized` are left to encode_segment.
  void add_token(const AddedToken& token);
  void surround(std::vector<int32_t> before, std::vector<int32_t> after);
  void identify(const Settings& settings, std::string_view file_content, std::optional<int32_t> own_eos_id);

  const AddedToken* added_token(int32_t id) const;
  std::optional<int32_t> id_of(const std::string& token) const;
  // The id of "eos_token" or the like, if the settings name that token.
  std::optional<int32_t> named_id(const Settings& settings, const std::string& name) const;

 private:
  virtual std::optional<int32_t> vocabulary_id(std::string_view token) const = 0;
  virtual void encode_segment(std::string_view text, bool opens_text, std::vector<int32_t>& ids) const = 0;
  virtual std::string decode_all(std::span<const int32_t> ids) const = 0;
  // The length of a token's text, in a unit that adds up to the same sum however a text is cut into tokens.
  virtual size_t width(int32_t id) const = 0;

  // Appends the ids, and returns each segment with the index of its first id.
  std::vector<std::pair<Segment, size_t>> encode_segments(std::string_view text, std::vector<int32_t>& ids) const;

  // Progress through one segment, so that ascending offsets are located in linear time.
  struct Cursor {
    size_t segment = 0;  // the segment's first byte in the text
    size_t bytes = 0;
    size_t width = 0;  // of the first `bytes` bytes
    size_t tokens = 0;
    size_t covered = 0;  // the width of the first `tokens` tokens
  };
  size_t width_of(std::string_view text, bool opens_text) const;
  Span count_tokens(Cursor& cursor, std::string_view start, bool opens_text,
                    std::span<const int32_t> segment_ids) const;

  AddedTokenFinder finder_;
  std::unordered_map<int32_t, AddedToken> added_;
  std::unordered_map<std::string, int32_t> added_ids_;
  std::vector<int32_t> before_;
  std::vector<int32_t> after_;
  std::optional<int32_t> eos_id_;
  std::string fingerprint_;
};

// `path` is for messages.
std::unique_ptr<Tokenizer> read_tokenizer_json(std::string_view content, const fs::path& path,
                                               const Settings& settings);
std::unique_ptr<Tokenizer> read_sentencepiece(const std::string& content, const fs::path& path,
                                              const Settings& settings);

}  // namespace finetune::tokenizers
