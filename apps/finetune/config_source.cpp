#include "config_source.h"

#include "base/strings.h"
#include "config/kinds.h"
#include "gguf/base.h"
#include "text/chat_sources.h"

namespace finetune {
namespace {

// A run or a sweep that began without its parent's settings goes on without them, as do such a sweep's trials.
bool inherits(const fs::path& directory) try {
  for (const fs::path& file :
       {directory / "description.json", directory / "sweep.json", directory.parent_path() / "sweep.json"}) {
    if (std::error_code unreachable; !fs::is_regular_file(file, unreachable)) continue;
    const Json stored = Json::parse(read_file(file), nullptr, /*allow_exceptions=*/false);
    return stored.is_object() && stored.value("inherits", false);
  }
  return true;
} catch (const InputError& error) {
  throw MachineError("{}", error.what());  // as for any file of a run that cannot be read
}

void add_template_tokens(ConfigSource& source, Network network) {
  const Config config = check_config(source).config;
  std::vector<PromptConfig> prompts = {config.prompt};
  for (const DatasetConfig& dataset : config.datasets) prompts.push_back(dataset.prompt);
  std::vector<std::string> tokens = config.model_parameters.new_tokens;
  for (const PromptConfig& prompt : prompts) {
    if (!prompt.chat || !prompt.chat->template_from) continue;
    const std::string& from = *prompt.chat->template_from;
    const bool is_local = fs::exists(config.base_model) && (from == kChatMl || fs::is_directory(from));
    if (!is_local && network == Network::Forbidden) continue;
    add_missing_tokens(from, fetch_base(config.base_model, ModelFiles::Description).folder, tokens);
  }
  if (tokens == config.model_parameters.new_tokens) return;
  source.overrides.push_back({"model_parameters.new_tokens", kinds::to_node(tokens), "prompt.chat.template_from"});
  source.notes.push_back(fmt::format(
      "the base lacks some of the chat template's tokens, so model_parameters.new_tokens is {}.", join(tokens)));
}

}  // namespace

ConfigSource completed(ConfigSource source, Network network, const std::optional<std::string>& resumed) {
  if (!resumed || inherits(*resumed)) source = inherit_from_parent(std::move(source), network);
  add_template_tokens(source, network);
  return source;
}

}  // namespace finetune
