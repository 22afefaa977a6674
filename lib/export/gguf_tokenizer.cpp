#include "base/strings.h"
#include "export/gguf_parts.h"
#include "gguf/splitters.h"
#include "text/chat_sources.h"
#include "text/tokenizer.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

// llama.cpp's name for the pre-tokenizer, which splits a text into words.
std::string splitter_name(const Vocabulary& vocabulary, const fs::path& folder) {
  if (!vocabulary.byte_level) return "default";
  std::optional<std::string> name;
  for (const GgufSplitter& splitter : gguf_splitters()) {
    if (splitter.splits == vocabulary.splits && (!name || splitter.whole_words == vocabulary.whole_words))
      name = splitter.names.front();
  }
  if (name) return *name;
  throw ConfigError(
      "--format: the tokenizer in {} splits text in a way that has no GGUF name here. Export the model as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      folder.string());
}

}  // namespace

void add_tokenizer(GgufFile& file, const Architecture& model, const Prompter& prompter, const PromptFormat& format) {
  const Config& config = prompter.recipe().config();
  const ModelText& text = prompter.recipe().model();
  const TokenIds around_nothing = prompter.tokenizer().encode("", Tokenizer::Specials::Add);
  Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const auto set = [&](const char* key, const auto& value) { file.set(std::string("tokenizer.ggml.") + key, value); };

  set("model", std::string(vocabulary.byte_level ? "gpt2" : "llama"));
  set("pre", splitter_name(vocabulary, text.folder));
  // llama.cpp prints user-defined tokens, and finds them in the raw text, where a space is not yet U+2581.
  for (const int32_t id : prompter.answer_tokens()) vocabulary.kinds.at(id) = Vocabulary::Kind::UserDefined;
  for (size_t id = 0; id < vocabulary.pieces.size() && !vocabulary.byte_level; ++id) {
    if (vocabulary.kinds[id] == Vocabulary::Kind::UserDefined) replace_all(vocabulary.pieces[id], "\u2581", " ");
  }
  set("tokens", vocabulary.pieces);
  std::vector<int32_t> kinds;
  for (const Vocabulary::Kind kind : vocabulary.kinds) kinds.push_back(static_cast<int32_t>(kind));
  set("token_type", kinds);
  if (vocabulary.byte_level) {
    set("merges", vocabulary.merges);
  } else {
    set("scores", vocabulary.scores);
    set("add_space_prefix", vocabulary.adds_space);
  }

  const bool adds_bos = !around_nothing.empty();
  if (adds_bos) vocabulary.named_ids["bos_token"] = around_nothing.front();
  if (const auto eos = prompter.tokenizer().eos_id()) vocabulary.named_ids["eos_token"] = *eos;
  set("add_bos_token", adds_bos);
  set("add_eos_token", around_nothing.size() > 1);
  for (const auto& [name, key] : {std::pair{"bos_token", "bos_token_id"},
                                  {"eos_token", "eos_token_id"},
                                  {"unk_token", "unknown_token_id"},
                                  {"pad_token", "padding_token_id"}}) {
    if (vocabulary.named_ids.contains(name)) set(key, static_cast<uint32_t>(vocabulary.named_ids[name]));
  }
  // The first stop token is the one that training put after each answer.
  if (const TokenIds stop_ids = prompter.stop_ids(); !stop_ids.empty())
    set("eot_token_id", static_cast<uint32_t>(stop_ids.front()));

  if (const auto own = configured_chat_template(config.prompt, prompter.recipe().model().folder))
    vocabulary.chat_template = own;
  if (format.chat_template) vocabulary.chat_template = format.chat_template;
  if (vocabulary.chat_template) file.set("tokenizer.chat_template", *vocabulary.chat_template);

  const GenerationConfig& generation = config.generation;  // llama.cpp's defaults for a request
  file.set("general.sampling.temp", static_cast<float>(generation.do_sample ? generation.temperature : 0));
  file.set("general.sampling.top_k", static_cast<int32_t>(std::min<int64_t>(generation.top_k, INT32_MAX)));
  file.set("general.sampling.top_p", static_cast<float>(generation.top_p));
  file.set("general.sampling.min_p", 0.0F);
  file.set("general.sampling.penalty_repeat", static_cast<float>(generation.repetition_penalty));
  const auto name_of_model = model.gguf.model_name;
  file.set("general.name", name_of_model != nullptr ? name_of_model(vocabulary.pieces)
                                                    : fs::path(config.base_model).filename().string());
}

}  // namespace finetune
