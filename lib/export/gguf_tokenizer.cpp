#include "export/gguf_tokenizer.h"

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/prompts.h"
#include "text/tokenizer.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

// llama.cpp knows each way to split a text by a name.
std::string splitter_name(const Vocabulary& vocabulary, const fs::path& folder) {
  if (!vocabulary.byte_level) return "default";
  const auto words_with = [](const std::string& numbers) {
    return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + numbers +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  };
  const std::string splits = join(vocabulary.splits, ",");
  if (splits == words_with(R"(\p{N}{1,3})")) return "llama-bpe";
  if (splits == words_with(R"(\p{N})")) return "qwen2";
  if (splits == "Digits,ByteLevel") return "smollm";
  if (splits == "ByteLevel") return "gpt-2";
  throw ConfigError(
      "--format: the tokenizer in {} splits text in a way that has no GGUF name here. Export the model as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      folder.string());
}

}  // namespace

void add_tokenizer(GgufFile& file, const TrainedRun& run) {
  const ModelText text = run.text();
  const Prompter prompter(run.config(), text);
  const TokenIds around_nothing = prompter.tokenizer().encode("", Tokenizer::Specials::Add);
  Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const auto set = [&](const char* key, const auto& value) { file.set(std::string("tokenizer.ggml.") + key, value); };

  set("model", std::string(vocabulary.byte_level ? "gpt2" : "llama"));
  set("pre", splitter_name(vocabulary, text.folder));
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

  // The first stop token is the one that training put after each answer.
  const TokenIds stop_ids = prompter.stop_ids();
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
  if (!stop_ids.empty()) set("eot_token_id", static_cast<uint32_t>(stop_ids.front()));

  const auto& chat = run.config().prompt.chat;
  if (chat && chat->template_file) vocabulary.chat_template = read_file(*chat->template_file);
  if (vocabulary.chat_template) file.set("tokenizer.chat_template", *vocabulary.chat_template);
}

}  // namespace finetune
