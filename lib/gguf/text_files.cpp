#include "gguf/text_files.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "base/log.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "gguf/splitters.h"
#include "text/tokenizer_files.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

constexpr const char* kSpacePiece = "\u2581";

// By tokenizer.ggml.model. Gemma 4 has SentencePiece's pieces, and a list of merges.
enum class Algorithm { ByteLevel, SentencePiece, MergedPieces };
const std::map<std::string, Algorithm> kAlgorithms = {
    {"gpt2", Algorithm::ByteLevel}, {"llama", Algorithm::SentencePiece}, {"gemma4", Algorithm::MergedPieces}};

// The marks of a turn, which some converters left as ordinary tokens. llama.cpp and Ollama know these by their text.
constexpr std::array kTurnMarks = {"<|eot_id|>", "<|im_end|>",      "<|end|>",      "<|endoftext|>",
                                   "<turn|>",    "<start_of_turn>", "<end_of_turn>"};

const GgufSplitter& splitter_called(const std::string& name, const std::string& source) {
  std::vector<std::string> known;
  for (const GgufSplitter& splitter : gguf_splitters()) {
    if (std::ranges::count(splitter.names, name) > 0) return splitter;
    known.insert(known.end(), splitter.names.begin(), splitter.names.end());
  }
  throw InputError("{}: the pre-tokenizer `{}` (tokenizer.ggml.pre) is not supported, only {}. {}", source,
                   utf8_prefix(name, 100), join(known),
                   name == "default" ? "Fetch a newer conversion of the model." : "Choose another base_model.");
}

Json sequence(const char* key, const Json& steps) { return {{"type", "Sequence"}, {key, steps}}; }

Json replacement(const char* from, const char* to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

Json byte_level(bool splits) {
  return {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", splits}};
}

// Builds tokenizer.json, and notes the special tokens on the way.
class TokenizerMaker {
 public:
  using Kind = Vocabulary::Kind;

  TokenizerMaker(GgufHeader& file, size_t rows) : file_(file), keys_(file.tokenizer) {
    const auto name = keys_.take<std::string>("ggml.model");
    if (!kAlgorithms.contains(name)) keys_.refuse("ggml.model", name);
    const Algorithm algorithm = kAlgorithms.at(name);
    const bool by_score = algorithm == Algorithm::SentencePiece;
    read_pieces(rows);
    read_named_ids(/*usual_ids=*/by_score);
    json_["model"] = {{"type", "BPE"}, {"vocab", ids_}};
    if (keys_.take<bool>("ggml.normalizer.nfc", false)) normalizers_.push_back({{"type", "NFC"}});
    const bool usually_adds_bos = algorithm == Algorithm::ByteLevel ? use_byte_level() : use_byte_fallback(by_score);
    json_["normalizer"] = normalizers_.empty() ? Json() : sequence("normalizers", normalizers_);
    json_["added_tokens"] = added_tokens();
    // llama.cpp adds Gemma 4's BOS whatever the file says.
    surround(keys_.take<bool>("ggml.add_bos_token", usually_adds_bos) || algorithm == Algorithm::MergedPieces,
             keys_.take<bool>("ggml.add_eos_token", false));
  }

  const Json& json() const { return json_; }
  const std::map<std::string, int64_t>& named_ids() const { return named_ids_; }
  const std::string& piece(int64_t id) const { return pieces_[id]; }
  const std::vector<int64_t>& end_ids() const { return end_ids_; }

 private:
  // Converters pad the list up to the embedding's rows, and Ollama's list may go beyond them.
  void read_pieces(size_t rows) {
    pieces_ = keys_.take<std::vector<std::string>>("ggml.tokens");
    pieces_.resize(std::min(pieces_.size(), rows));
    const auto kinds = keys_.take<std::vector<double>>("ggml.token_type", std::vector<double>(pieces_.size(), 1));
    if (kinds.size() < pieces_.size()) keys_.fail("ggml.token_type", "must have an entry for every token");
    for (size_t id = 0; id < pieces_.size(); ++id) {
      const std::string& text = pieces_[id];
      if (unicode::valid_bytes(text) < text.size()) keys_.fail("ggml.tokens", fmt::format("is not UTF-8 at {}", id));
      if (std::isnan(kinds[id]) || kinds[id] < 0 || kinds[id] > 6)
        keys_.fail("ggml.token_type", fmt::format("is unknown at {}", id));
      kinds_.push_back(std::ranges::count(kTurnMarks, text) > 0 ? Kind::Control : static_cast<Kind>(kinds[id]));
      if (!text.empty() && text != fmt::format("[PAD{}]", id)) ids_[text] = std::ssize(kinds_) - 1;
    }
  }

  bool is_token(int64_t id) const {
    return id < std::ssize(pieces_) && ids_.contains(pieces_[id]) && ids_.at(pieces_[id]) == id;
  }

  // As in llama.cpp, an id that has no token counts as absent.
  void read_named_ids(bool usual_ids) {
    if (usual_ids) {
      for (int id = 0; const char* name : {"unknown", "bos", "eos"})
        keys_.assume(fmt::format("ggml.{}_token_id", name), id++);
    }
    const auto take_id = [&](const std::string& key) {
      const int64_t id = keys_.peek(key) == -1 ? UINT32_MAX : keys_.take_count(key, UINT32_MAX, UINT32_MAX);
      return is_token(id) ? std::optional(id) : std::nullopt;
    };
    const auto add_end = [&](std::optional<int64_t> id) {
      if (id && std::ranges::count(end_ids_, *id) == 0) end_ids_.push_back(*id);
    };
    for (const auto& [name, key] : {std::pair{"bos", "bos"}, {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
      if (const auto id = take_id(fmt::format("ggml.{}_token_id", key))) named_ids_[name] = *id;
    }
    if (named_ids_.contains("eos")) add_end(named_ids_["eos"]);
    for (const char* key : {"ggml.eot_token_id", "ggml.eom_token_id"}) add_end(take_id(key));
    for (const Json& id : keys_.take<Json>("ggml.eos_token_ids", Json::array())) {  // Ollama's
      keys_.set("ggml.eos_token_ids", id);
      add_end(take_id("ggml.eos_token_ids"));
    }
  }

  // A merge of tokens that the vocabulary lacks could give no id.
  Json listed_merges() {
    Json merges = Json::array();
    for (const std::string& merge : keys_.take<std::vector<std::string>>("ggml.merges")) {
      const size_t space = merge.find(' ', 1);
      if (space == std::string::npos) keys_.fail("ggml.merges", "has an entry that is not two tokens");
      const std::string left = merge.substr(0, space);
      const std::string right = merge.substr(space + 1);
      if (ids_.contains(left) && ids_.contains(right) && ids_.contains(left + right))
        merges.push_back(Json::array({left, right}));
    }
    return merges;
  }

  // A converter that finds no tokenizer.model gives all the pieces one score.
  bool lacks_scores(const std::vector<double>& scores) const {
    std::optional<double> first;
    for (size_t id = 0; id < kinds_.size(); ++id) {
      if (kinds_[id] != Kind::Normal) continue;
      if (scores[id] != first.value_or(scores[id])) return false;
      first = scores[id];
    }
    return true;
  }

  // SentencePiece joins the two neighbours that make the piece with the highest score. Among equal scores it takes the
  // leftmost, so a piece that has begun to grow goes first.
  Json merges_by_score() {
    auto scores = keys_.take<std::vector<double>>("ggml.scores");
    if (scores.size() < pieces_.size()) keys_.fail("ggml.scores", "must have an entry for every token");
    if (lacks_scores(scores)) {
      log::warning(
          "{}: the tokenizer has no scores, so the tokens are the original model's, and llama.cpp's may differ.",
          file_.source);
      if (keys_.has("ggml.merges")) return listed_merges();
      for (size_t id = 0; id < scores.size(); ++id)
        scores[id] = -static_cast<double>(id);  // as SentencePiece numbers them
    }
    constexpr int64_t kLongestPiece = 256;
    std::vector<std::tuple<double, int64_t, int64_t>> cuts;  // in ascending order: -score, -bytes on the left, id
    for (const auto& [text, id] : ids_) {
      if (std::isnan(scores[id])) keys_.fail("ggml.scores", "holds a NaN");
      for (int64_t cut = 1; cut < std::min(std::ssize(text), kLongestPiece); ++cut) {
        if (ids_.contains(text.substr(0, cut)) && ids_.contains(text.substr(cut)))
          cuts.emplace_back(-scores[id], -cut, id);
      }
    }
    std::ranges::sort(cuts);
    Json merges = Json::array();
    for (const auto& [score, cut, id] : cuts)
      merges.push_back(Json::array({pieces_[id].substr(0, -cut), pieces_[id].substr(-cut)}));
    return merges;
  }

  // Like the next, returns whether llama.cpp adds BOS to such a model's texts by default.
  bool use_byte_level() {
    const GgufSplitter& splitter = splitter_called(keys_.take<std::string>("ggml.pre", "default"), file_.source);
    Json steps = Json::array();
    for (const std::string& split : splitter.splits) {
      if (split == "Digits") {
        steps.push_back({{"type", "Digits"}, {"individual_digits", true}});
      } else if (split != "ByteLevel") {
        steps.push_back(
            {{"type", "Split"}, {"pattern", {{"Regex", split}}}, {"behavior", "Isolated"}, {"invert", false}});
      }
    }
    steps.push_back(byte_level(splitter.splits.back() == "ByteLevel"));
    json_["pre_tokenizer"] = sequence("pretokenizers", steps);
    json_["decoder"] = byte_level(true);
    json_["model"]["ignore_merges"] = splitter.whole_words;
    json_["model"]["merges"] = listed_merges();
    keys_.ignore({"ggml.scores", "ggml.add_space_prefix"});  // as llama.cpp does here
    return splitter.whole_words;
  }

  // llama.cpp puts SentencePiece's space before every stretch of text between added tokens.
  bool use_byte_fallback(bool by_score) {
    const bool adds_space = keys_.take<bool>("ggml.add_space_prefix", by_score) && by_score;
    if (adds_space) normalizers_.push_back({{"type", "Prepend"}, {"prepend", kSpacePiece}});
    normalizers_.push_back(replacement(" ", kSpacePiece));
    Json steps = {replacement(kSpacePiece, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
    if (adds_space) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    json_["decoder"] = sequence("decoders", steps);
    json_["model"].update({{"byte_fallback", true}, {"fuse_unk", true}});
    json_["model"]["merges"] = by_score ? merges_by_score() : listed_merges();
    if (named_ids_.contains("unk")) json_["model"]["unk_token"] = pieces_[named_ids_["unk"]];
    keys_.ignore({"ggml.pre", "ggml.scores", "ggml.merges"});
    if (by_score) keys_.ignore({"ggml.metaspace.prepend_scheme"});
    return true;
  }

  Json added_tokens() const {
    const std::optional<std::vector<std::string>>& unstripped = file_.unstripped_tokens;
    Json tokens = Json::array();
    for (int64_t id = 0; id < std::ssize(pieces_); ++id) {
      const bool special = kinds_[id] == Kind::Control || kinds_[id] == Kind::Unknown;
      if (!is_token(id) || (!special && kinds_[id] != Kind::UserDefined)) continue;
      tokens.push_back({{"id", id},
                        {"content", pieces_[id]},
                        {"special", special || std::ranges::count(end_ids_, id) > 0},
                        {"normalized", false},
                        {"single_word", false},
                        {"lstrip", false},
                        {"rstrip", unstripped && std::ranges::count(*unstripped, pieces_[id]) == 0}});
    }
    return tokens;
  }

  void surround(bool with_bos, bool with_eos) {
    Json items = Json::array();
    Json tokens = Json::object();
    const auto add = [&](const std::string& name) {
      if (!named_ids_.contains(name))
        keys_.fail(fmt::format("ggml.{}_token_id", name), "must name a token, which goes with every text");
      const std::string& text = pieces_[named_ids_[name]];
      items.push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
      tokens[text] = {{"id", text}, {"ids", {named_ids_[name]}}, {"tokens", {text}}};
    };
    if (with_bos) add("bos");
    items.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
    if (with_eos) add("eos");
    Json pair = items;
    pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
    json_["post_processor"] = {
        {"type", "TemplateProcessing"}, {"single", items}, {"pair", pair}, {"special_tokens", tokens}};
  }

  const GgufHeader& file_;
  GgufKeys& keys_;
  std::vector<std::string> pieces_;
  std::vector<Kind> kinds_;
  std::unordered_map<std::string, int64_t> ids_;
  std::map<std::string, int64_t> named_ids_;  // by "bos", "eos", "unk" and "pad"
  std::vector<int64_t> end_ids_;
  Json normalizers_ = Json::array();
  Json json_ = {{"version", "1.0"}};
};

}  // namespace

std::map<std::string, std::string> read_gguf_text_files(GgufHeader& file, Json& config) {
  const TokenizerMaker tokenizer(file, config["vocab_size"]);
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
  for (const auto& [name, id] : tokenizer.named_ids()) settings[name + "_token"] = tokenizer.piece(id);
  Json ids;
  for (const std::string name : {"bos", "eos", "pad"})  // null overrides the family's default in Transformers
    ids[name + "_token_id"] = tokenizer.named_ids().contains(name) ? Json(tokenizer.named_ids().at(name)) : Json();
  config.update(ids);
  if (tokenizer.end_ids().size() > 1) ids["eos_token_id"] = tokenizer.end_ids();

  std::map<std::string, std::string> files = {{"tokenizer.json", tokenizer.json().dump()},
                                              {"tokenizer_config.json", settings.dump(2)},
                                              {"generation_config.json", ids.dump(2)}};
  GgufKeys& keys = file.tokenizer;
  for (const auto& [name, key] :
       {std::pair{kChatTemplateFile, "chat_template"}, {kToolTemplateFile, "chat_template.tool_use"}}) {
    if (auto text = keys.take<std::string>(key, ""); !text.empty()) files[name] = std::move(text);
  }
  for (const char* key :
       {"ggml.remove_extra_whitespaces", "ggml.normalizer.lowercase", "ggml.normalizer.strip_accents"})
    keys.expect(key, false);
  keys.ignore(
      {"*_token_id", "ggml.add_*", "ggml.clean_spaces", "ggml.suppress_tokens", "chat_template*", "huggingface.*"});
  keys.refuse_rest();
  return files;
}

}  // namespace finetune
