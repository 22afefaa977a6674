#include "base/error.h"
#include "base/json.h"
#include "data/dataset.h"

namespace finetune {

ModelText read_model_text(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json whole = read_json(path);
  const Json& config = whole.contains("text_config") && whole["text_config"].is_object() ? whole["text_config"] : whole;
  const auto count = [&](const char* key) -> std::optional<int64_t> {
    if (!config.contains(key) || config[key].is_null()) return std::nullopt;
    if (config[key].is_number_integer() && config[key] > 0 && config[key] <= INT32_MAX) return config[key];
    throw InputError("{}: {} must be a positive whole number. Repair the file or fetch it again.", path.string(), key);
  };

  std::optional<int64_t> vocabulary = count("vocab_size");
  std::optional<int64_t> context = count("max_sequence_length");
  if (!context) context = count("max_position_embeddings");
  if (!context) context = count("n_positions");
  if (config.contains("model_type") && config["model_type"] == "gemma3_text") {  // whose files leave out its defaults
    vocabulary = vocabulary.value_or(262'208);
    context = context.value_or(131'072);
  }
  if (!vocabulary) throw InputError("{}: vocab_size is missing. Repair the file or fetch it again.", path.string());
  return {folder, *vocabulary, context.value_or(2048)};
}

}  // namespace finetune
