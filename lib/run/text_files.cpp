#include "run/text_files.h"

#include "base/log.h"
#include "text/tokenizer_files.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

// Of the base's settings only its token ids stay: `predict` obeys no other.
void write_generation_config(const fs::path& folder, const Prompter& prompter) {
  const fs::path path = folder / "generation_config.json";
  const Json base = fs::exists(path) ? read_json(path) : Json::object();
  const GenerationConfig& generation = prompter.recipe().config().generation;
  const bool samples = generation.do_sample && generation.temperature > 0;
  OrderedJson settings = {{"do_sample", samples}, {"repetition_penalty", generation.repetition_penalty}};
  // Transformers refuses these three beside greedy decoding.
  if (samples)
    settings.update(
        {{"temperature", generation.temperature}, {"top_k", generation.top_k}, {"top_p", generation.top_p}});
  if (generation.max_new_tokens) settings["max_new_tokens"] = *generation.max_new_tokens;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (base.contains(key)) settings[key] = base[key];
  }
  const TokenIds stop_ids = prompter.recipe().has_tokenizer() ? prompter.stop_ids() : TokenIds();
  if (stop_ids.size() > base.value("eos_token_id", Json()).size()) settings["eos_token_id"] = stop_ids;
  write_json(path, settings);
}

// Transformers scores the last token that is not padding, and many bases pad with the EOS that ends every row.
void choose_pad_token(const fs::path& folder, const Prompter& prompter) {
  const ModelText& text = prompter.recipe().model();
  const Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const TokenIds stop_ids = prompter.stop_ids();
  TokenIds candidates;
  if (vocabulary.named_ids.contains("pad_token")) candidates.push_back(vocabulary.named_ids.at("pad_token"));
  for (int32_t id = 0; id < text.vocabulary_size; ++id) {
    if (prompter.tokenizer().is_special(id)) candidates.push_back(id);
  }
  const auto pad = std::ranges::find_if(
      candidates, [&](int32_t id) { return std::ranges::count(stop_ids, id) == 0 && !prompter.shows(id); });
  // With no pad token, Transformers scores the last token of one row at a time.
  const Json id = pad == candidates.end() ? Json() : Json(*pad);
  const Json token = pad == candidates.end() ? Json() : Json(vocabulary.pieces[*pad]);
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"})
    edit_json(folder / file, [&](Json& settings) { settings["pad_token"] = token; });
  for (const char* file : {"config.json", "generation_config.json"}) {
    edit_json(folder / file, [&](Json& settings) {
      settings["pad_token_id"] = id;
      if (settings.contains("text_config")) settings["text_config"]["pad_token_id"] = id;
    });
  }
}

}  // namespace

void fit_text_files(const fs::path& folder, const Prompter& prompter) {
  write_generation_config(folder, prompter);
  if (!prompter.recipe().has_tokenizer()) return;
  if (prompter.recipe().config().trainer.objective().reward_model()) return choose_pad_token(folder, prompter);
  make_tokens_ordinary(folder, prompter.answer_tokens());
}

void note_system_prompt(const Config& config, const fs::path& output) {
  if (!config.prompt.chat || !config.prompt.chat->system) return;
  log::note("{} holds the system prompt, which anyone who gets it can read.", output.string());
}

}  // namespace finetune
