#include "picture/processor_settings.h"

#include <cmath>

#include "base/strings.h"
#include "text/tokenizers/settings.h"

namespace finetune::pictures {
namespace {

constexpr const char* kOverridesKey = "preprocessing.image_processor_kwargs";

Fields read_fields(const fs::path& path) { return {fs::exists(path) ? read_json(path) : Json::object(), path}; }

// Transformers takes a null for an absent key.
Json without_nulls(const Json& object) {
  Json kept = Json::object();
  kept.merge_patch(object);
  return kept;
}

std::map<std::string, std::string> read_named_tokens(const fs::path& folder) {
  tokenizers::Settings settings(folder);
  for (const char* group : {"model_specific_special_tokens", "extra_special_tokens"}) {
    const Json& named = tokenizers::member(settings.config, group);
    if (!named.is_object()) continue;
    for (const auto& [name, token] : named.items()) {
      if (token.is_string()) settings.named_tokens[name] = token.get<std::string>();
    }
  }
  return settings.named_tokens;
}

std::vector<std::string> keys_of(const Json& object) {
  std::vector<std::string> keys;
  for (const auto& entry : object.items()) keys.push_back(entry.key());
  return keys;
}

}  // namespace

ProcessorFiles::ProcessorFiles(const fs::path& model)
    : folder(model),
      processor(read_fields(model / "processor_config.json")),
      image(processor.has("image_processor") ? processor.object("image_processor")
                                             : read_fields(model / "preprocessor_config.json")) {}

std::string ProcessorFiles::type() const {
  auto name = image.get<std::string>("image_processor_type", "");
  for (const std::string_view backend : {"Fast", "Pil"}) {
    if (name.ends_with(backend)) name.resize(name.size() - backend.size());
  }
  return name;
}

ProcessorSettings::ProcessorSettings(ProcessorFiles files, Json defaults, const std::vector<std::string>& overridable,
                                     const Json& overrides)
    : files_(std::move(files)), values_(defaults), tokens_(read_named_tokens(files_.folder)) {
  if (!overrides.is_null() && !overrides.is_object())
    throw ConfigError("{} must be a map, with keys among: {}.", kOverridesKey, join(overridable));
  if (overrides.is_object()) overrides_ = without_nulls(overrides);
  for (const std::string& key : keys_of(overrides_)) {
    if (std::ranges::find(overridable, key) != overridable.end()) continue;
    throw ConfigError("{}.{} cannot be set for {}. Remove it, or use one of: {}.", kOverridesKey, key, files_.type(),
                      join(overridable));
  }
  values_.update(without_nulls(files_.image.json()));
  values_.merge_patch(overrides_);

  // Other keys in a size would choose another way of resizing.
  for (const auto& [key, usual] : defaults.items()) {
    if (usual.is_object() && (!values_[key].is_object() || keys_of(values_[key]) != keys_of(usual)))
      fail(key, fmt::format("must be a map of {}", join(keys_of(usual), " and ")));
  }
}

Json ProcessorSettings::value(const std::string& key) const { return at_key(values_, key); }

bool ProcessorSettings::flag(const std::string& key) const {
  if (!value(key).is_boolean()) fail(key, "must be true or false");
  return value(key).get<bool>();
}

int64_t ProcessorSettings::whole(const std::string& key, int64_t least, int64_t most) const {
  const double number = value(key).is_number() ? value(key).get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(least) || number > static_cast<double>(most))
    fail(key, fmt::format("must be a whole number from {} to {}", least, most));
  return static_cast<int64_t>(number);
}

void ProcessorSettings::require(const std::string& key, bool wanted) const {
  if (flag(key) == wanted) return;
  if (overrides_.contains(key)) fail(key, fmt::format("is supported only as {}. Remove it", wanted));
  throw InputError("{0}: `{1}` is supported only as {2}. Set {3}.{1} to {2}.", files_.image.source(), key, wanted,
                   kOverridesKey);
}

void ProcessorSettings::fail(const std::string& key, const std::string& problem) const {
  if (!at_key(overrides_, key).is_null()) throw ConfigError("{}.{} {}.", kOverridesKey, key, problem);
  files_.image.fail(key, problem);
}

int64_t ProcessorSettings::grid_side(const std::string& key, int64_t usual_tokens) const {
  const int64_t tokens = files_.processor.count(key, usual_tokens, 4096);
  const int64_t side = std::lround(std::sqrt(tokens));
  if (side * side != tokens) files_.processor.fail(key, "must be a square number");
  return side;
}

std::string ProcessorSettings::token(const std::string& name, const std::string& usual) const {
  const auto found = tokens_.find(name);
  if (found == tokens_.end()) return usual;
  if (found->second.empty() || found->second.size() > 256) {
    throw InputError("{}: `{}` must have 1 to 256 bytes. Repair the file or fetch it again.",
                     (files_.folder / "tokenizer_config.json").string(), name);
  }
  return found->second;
}

}  // namespace finetune::pictures
