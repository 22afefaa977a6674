#include "text/vocabulary.h"

#include <sentencepiece_processor.h>

#include <algorithm>

#include "base/error.h"
#include "text/tokenizers/pipeline.h"

namespace finetune {
namespace {

using Kind = Vocabulary::Kind;
using tokenizers::list_steps;
using tokenizers::member;

void set_piece(Vocabulary& vocabulary, int64_t id, const std::string& piece, Kind kind) {
  if (id < 0 || id >= std::ssize(vocabulary.pieces)) return;  // the model has no embedding for the id
  const bool is_byte = !vocabulary.byte_level && piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>');
  vocabulary.pieces[id] = piece;
  vocabulary.kinds[id] = is_byte ? Kind::Byte : kind;
}

void add_token(Vocabulary& vocabulary, int64_t id, const std::string& content, bool special) {
  const bool is_unknown = id < std::ssize(vocabulary.kinds) && vocabulary.kinds[id] == Kind::Unknown;
  if (!is_unknown) set_piece(vocabulary, id, content, special ? Kind::Control : Kind::UserDefined);
}

void read_pipeline(const Json& file, Vocabulary& vocabulary) {
  for (const Json* step : list_steps(member(file, "normalizer"), "normalizers"))
    vocabulary.adds_space |= step->at("type") == "Prepend";
  for (const Json* step : list_steps(member(file, "pre_tokenizer"), "pretokenizers")) {
    const auto type = step->at("type").get<std::string>();
    if (type == "Metaspace") {
      vocabulary.adds_space |= member(*step, "prepend_scheme") != "never" && member(*step, "add_prefix_space") != false;
      continue;
    }
    vocabulary.byte_level |= type == "ByteLevel";
    if (type == "ByteLevel" && member(*step, "use_regex") == false) continue;
    const Json& pattern = member(member(*step, "pattern"), "Regex");
    vocabulary.splits.push_back(pattern.is_string() ? pattern.get<std::string>() : type);
  }
}

void read_json_pieces(const Json& file, Vocabulary& vocabulary) {
  read_pipeline(file, vocabulary);
  const Json& model = file["model"];
  const Json& ids = model["vocab"];
  vocabulary.whole_words = member(model, "ignore_merges") == true;
  for (const auto& [piece, id] : ids.items())
    set_piece(vocabulary, id.get<int64_t>(), piece, member(model, "unk_token") == piece ? Kind::Unknown : Kind::Normal);
  float rank = 0;
  for (const Json& merge : model["merges"]) {
    std::string pair =
        merge.is_string() ? merge.get<std::string>() : merge[0].get<std::string>() + " " + merge[1].get<std::string>();
    if (vocabulary.byte_level) vocabulary.merges.push_back(pair);
    const Json& made = member(ids, pair.erase(pair.find(' ', 1), 1).c_str());
    if (!made.is_number() || made >= vocabulary.scores.size()) continue;
    float& score = vocabulary.scores[made.get<size_t>()];
    score = std::max(score, --rank);
  }
  for (const Json& token : member(file, "added_tokens")) {
    add_token(vocabulary, token["id"].get<int64_t>(), token["content"].get<std::string>(),
              token.value("special", false));
  }
}

void read_sentencepiece_pieces(const fs::path& path, const tokenizers::Settings& settings, Vocabulary& vocabulary) {
  sentencepiece::SentencePieceProcessor model;
  ensure(model.Load(path.string()).ok(), "a tokenizer that loaded once loads again");
  vocabulary.adds_space = settings.flag("add_prefix_space", true);
  for (int id = 0; id < std::min<int64_t>(model.GetPieceSize(), std::ssize(vocabulary.pieces)); ++id) {
    const Kind kind = model.IsControl(id) ? Kind::Control : Kind::Normal;
    set_piece(vocabulary, id, model.IdToPiece(id), model.IsUnknown(id) ? Kind::Unknown : kind);
    vocabulary.scores[id] = model.GetScore(id);
  }
}

}  // namespace

Vocabulary read_vocabulary(const fs::path& folder, int64_t size) {
  constexpr float kLeastScore = -1e9;
  const tokenizers::Settings settings(folder);
  Vocabulary vocabulary{.kinds = std::vector(size, Kind::Unused), .scores = std::vector(size, kLeastScore)};
  for (int64_t id = 0; id < size; ++id) vocabulary.pieces.push_back(fmt::format("[PAD{}]", id));
  if (fs::exists(folder / "tokenizer.json")) {
    read_json_pieces(read_json(folder / "tokenizer.json"), vocabulary);
  } else {
    read_sentencepiece_pieces(folder / "tokenizer.model", settings, vocabulary);
  }
  for (const tokenizers::AddedToken& token : settings.added_tokens)
    add_token(vocabulary, token.id, token.content, token.special);
  for (const auto& [name, content] : settings.named_tokens) {
    const auto found = std::ranges::find(vocabulary.pieces, content);
    if (found != vocabulary.pieces.end())
      vocabulary.named_ids[name] = static_cast<int32_t>(found - vocabulary.pieces.begin());
  }
  if (const auto source = settings.chat_template("default")) vocabulary.chat_template = source->text;
  return vocabulary;
}

}  // namespace finetune
