// tokenizer.model, through SentencePiece.

#include <sentencepiece_processor.h>

#include "text/tokenizers/pipeline.h"
#include "text/tokenizers/segmenting_tokenizer.h"

namespace finetune::tokenizers {
namespace {

using Processor = sentencepiece::SentencePieceProcessor;

// The protobuf `normalizer_spec { add_dummy_prefix: false }`. Appending this to a model overrides that field.
constexpr std::string_view kWithoutPrefix{"\x1A\x02\x18\x00", 4};

void load(Processor& processor, const std::string& content, const fs::path& path) {
  if (processor.LoadFromSerializedProto(content).ok()) return;
  throw InputError("{}: not a SentencePiece model. Fetch it again, or put the model's tokenizer.json beside it.",
                   path.string());
}

void check(const sentencepiece::util::Status& status) {
  if (!status.ok()) throw InputError("SentencePiece failed ({}). Fetch tokenizer.model again.", status.ToString());
}

class SentencePieceTokenizer final : public SegmentingTokenizer {
 public:
  SentencePieceTokenizer(const std::string& content, const fs::path& path, const Settings& settings)
      : prefix_first_(settings.flag("add_prefix_space", true)),
        prefix_others_(prefix_first_ && settings.flag("legacy", true)) {
    load(as_written_, content, path);
    if (!prefix_others_) load(without_prefix_, content + std::string(kWithoutPrefix), path);
    add_tokens(settings);

    const auto marker = [&](bool wanted, const std::string& name, int own_id) {
      const int32_t id = wanted ? named_id(settings, name).value_or(own_id) : -1;
      return id < 0 ? std::vector<int32_t>() : std::vector{id};
    };
    surround(marker(settings.flag("add_bos_token", true), "bos_token", as_written_.bos_id()),
             marker(settings.flag("add_eos_token", false), "eos_token", as_written_.eos_id()));
    identify(settings, content, as_written_.eos_id() < 0 ? std::nullopt : std::optional(as_written_.eos_id()));
  }

  TokenBytes token_bytes(int32_t id) const override {
    if (const AddedToken* added = added_token(id)) return {added->content};
    if (id < 0 || id >= as_written_.GetPieceSize()) return {};
    std::string piece = as_written_.IdToPiece(id);
    if (const auto byte = read_fallback_token(piece); byte && as_written_.IsByte(id))
      return {std::string(1, *byte), true};
    replace_all(piece, "▁", " ");
    return {piece};
  }

 private:
  // Chat templates write control pieces, such as "<s>", as text, in which SentencePiece would not recognise them.
  void add_tokens(const Settings& settings) {
    for (AddedToken token : settings.added_tokens) {
      token.normalized = false;
      add_token(token);
    }
    for (int id = 0; id < as_written_.GetPieceSize(); ++id) {
      if (!as_written_.IsControl(id) && !as_written_.IsUnknown(id)) continue;
      add_token({.id = id, .content = as_written_.IdToPiece(id), .special = true});
    }
  }

  const Processor& processor(bool opens_text) const {
    return (opens_text ? prefix_first_ : prefix_others_) ? as_written_ : without_prefix_;
  }

  std::optional<int32_t> vocabulary_id(std::string_view token) const override {
    const int id = as_written_.PieceToId(std::string(token));
    return as_written_.IdToPiece(id) == token ? std::optional(id) : std::nullopt;
  }

  void encode_segment(std::string_view text, bool opens_text, std::vector<int32_t>& ids) const override {
    std::vector<int> pieces;
    check(processor(opens_text).Encode({text.data(), text.size()}, &pieces));
    ids.insert(ids.end(), pieces.begin(), pieces.end());
  }

  std::string decode_all(std::span<const int32_t> ids) const override {
    std::string text;
    std::vector<int> run;
    const auto end_run = [&] {
      std::string decoded;
      check(processor(text.empty()).Decode(run, &decoded));
      text += decoded;
      run.clear();
    };
    for (const int32_t id : ids) {
      if (const AddedToken* added = added_token(id)) {
        end_run();
        text += added->content;
      } else if (id >= 0 && id < as_written_.GetPieceSize()) {
        run.push_back(id);
      }
    }
    end_run();
    return text;
  }

  size_t width(int32_t id) const override { return as_written_.IsByte(id) ? 1 : as_written_.IdToPiece(id).size(); }

  // Whether the model's own leading space goes before the text's first segment, and before segments after added tokens.
  bool prefix_first_;
  bool prefix_others_;
  Processor as_written_;
  Processor without_prefix_;
};

}  // namespace

std::unique_ptr<Tokenizer> read_sentencepiece(const std::string& content, const fs::path& path,
                                              const Settings& settings) {
  return std::make_unique<SentencePieceTokenizer>(content, path, settings);
}

}  // namespace finetune::tokenizers
