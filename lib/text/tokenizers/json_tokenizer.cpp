// tokenizer.json: the pipeline of Hugging Face's tokenizers library.

#include "base/unicode.h"
#include "text/tokenizers/bpe.h"
#include "text/tokenizers/pipeline.h"
#include "text/tokenizers/segmenting_tokenizer.h"

namespace finetune::tokenizers {
namespace {

class JsonTokenizer final : public SegmentingTokenizer {
 public:
  using SegmentingTokenizer::identify;

  JsonTokenizer(const Json& file, const Settings& settings) : model_(file.at("model")), pipeline_(file) {
    read_added_tokens(member(file, "added_tokens"), settings);
    read_post_processor(member(file, "post_processor"));
  }

  TokenBytes token_bytes(int32_t id) const override { return pipeline_.token_bytes(spelling(id)); }

 private:
  // The tokenizers library numbers the file's added tokens itself, whatever ids the file states. Transformers then
  // adds the tokens that only the settings list.
  void read_added_tokens(const Json& entries, const Settings& settings) {
    auto next_id = static_cast<int32_t>(model_.size());
    for (const Json& entry : entries) {
      AddedToken token = read_added_token(entry);
      if (token.content.empty()) continue;
      token.id = id_of(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      add(std::move(token));
    }
    for (const AddedToken& token : settings.added_tokens) {
      if (added_token(token.id) == nullptr && id_of(token.content).value_or(token.id) == token.id) add(token);
    }
  }

  void add(AddedToken token) {
    add_token(token);
    if (!token.normalized) return;
    token.content = pipeline_.normalize(token.content);
    normalized_finder_.add(std::move(token));
  }

  void read_post_processor(const Json& description) {
    std::vector<int32_t> before;
    std::vector<int32_t> after;
    for (const Json* step : list_steps(description, "processors")) {
      if (step->at("type") == "ByteLevel") continue;  // which only trims offsets
      if (step->at("type") != "TemplateProcessing") refuse_step("post-processor", *step);
      std::vector<std::vector<int32_t>> sides(1);
      for (const Json& item : step->at("single")) {
        if (item.contains("Sequence")) {
          sides.emplace_back();
          continue;
        }
        const auto name = item.at("SpecialToken").at("id").get<std::string>();
        for (const Json& id : step->at("special_tokens").at(name).at("ids")) sides.back().push_back(id.get<int32_t>());
      }
      if (sides.size() != 2) throw InputError("the post-processor's template must hold the text once");
      before.insert(before.begin(), sides[0].begin(), sides[0].end());
      after.insert(after.end(), sides[1].begin(), sides[1].end());
    }
    surround(std::move(before), std::move(after));
  }

  std::optional<int32_t> vocabulary_id(std::string_view token) const override { return model_.id_of(token); }

  void encode_segment(std::string_view text, bool opens_text, std::vector<int32_t>& ids) const override {
    const std::string normalized = pipeline_.normalize(text);
    for (const auto& [bytes, id] : normalized_finder_.split(normalized)) {
      if (id) {
        ids.push_back(*id);
        continue;
      }
      const Words words = pipeline_.pre_tokenize(bytes.of(normalized), opens_text && bytes.begin == 0);
      for (size_t i = 0; i < words.size(); ++i) model_.encode(words[i], ids);
    }
  }

  // A `normalized` added token is matched in the normalised text, so its spelling is normalised too.
  std::string spelling(const AddedToken& token) const {
    return token.normalized ? pipeline_.normalize(token.content) : token.content;
  }

  std::string spelling(int32_t id) const {
    const AddedToken* added = added_token(id);
    return added != nullptr ? spelling(*added) : std::string(model_.token(id));
  }

  std::string decode_all(std::span<const int32_t> ids) const override {
    std::vector<std::string> tokens;
    for (const int32_t id : ids) {
      if (std::string token = spelling(id); !token.empty()) tokens.push_back(std::move(token));
    }
    return pipeline_.decode(std::move(tokens));
  }

  size_t width(int32_t id) const override {
    if (const AddedToken* added = added_token(id)) return spelling(*added).size();
    const std::string_view token = model_.token(id);
    if (pipeline_.byte_level()) return unicode::length(token);
    return read_fallback_token(token) ? 1 : token.size();
  }

  Bpe model_;
  Pipeline pipeline_;
  AddedTokenFinder normalized_finder_;
};

std::unique_ptr<JsonTokenizer> build(const Json& file, const fs::path& path, const Settings& settings) try {
  return std::make_unique<JsonTokenizer>(file, settings);
} catch (const InputError& error) {
  throw InputError("{}: {}. Use a model with a BPE tokenizer, or tokenise the rows beforehand.", path.string(),
                   error.what());
} catch (const Json::exception& error) {
  throw InputError("{}: not a tokenizer ({}). Fetch the file again.", path.string(), error.what());
}

}  // namespace

std::unique_ptr<Tokenizer> read_tokenizer_json(std::string_view content, const fs::path& path,
                                               const Settings& settings) {
  auto tokenizer = build(parse_json(content, path.string()), path, settings);
  tokenizer->identify(settings, content, std::nullopt);
  return tokenizer;
}

}  // namespace finetune::tokenizers
