#include "data/cache_key.h"

#include <fmt/format.h>

#include "base/sha256.h"

namespace finetune {
namespace {

// Structured bindings name every field, so a new setting does not compile until it is in the key.
class Key {
 public:
  template <typename... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }
  std::string finish() { return hash_.finish(); }

 private:
  template <typename T>
  void add_one(const T& value) {
    if constexpr (std::is_enum_v<T>) {
      add(static_cast<int>(value));
    } else {
      const std::string text = fmt::format("{}", value);
      hash_.add(fmt::format("{}:", text.size())).add(text);
    }
  }
  template <typename T>
  void add_one(const std::optional<T>& value) {
    add(value.has_value());
    if (value) add(*value);
  }
  void add_one(const FeatureConfig& feature) {
    const auto& [name, column, max_length, lowercase, strategy, fill_value] = feature;
    add(name, column, max_length, lowercase, strategy, fill_value);
  }
  void add_one(const ChatConfig& chat) {
    const auto& [column, completion_column, template_file, template_kwargs, keep_reasoning] = chat;
    add(column, completion_column, template_file, template_kwargs, keep_reasoning);
  }
  void add_one(const PromptConfig& prompt) {
    const auto& [text, task, chat] = prompt;
    add(text, task, chat);
  }
  void add_one(const PreprocessingConfig& preprocessing) {
    const auto& [max_length, sample_ratio, sample_size, split] = preprocessing;
    const auto& [type, shares, column] = split;
    add(max_length, sample_ratio, sample_size, type, shares[0], shares[1], shares[2], column);
  }

  Sha256 hash_;
};

std::string content_hash(const fs::path& path) {
  constexpr size_t kBlock = 16 << 20;
  const MappedFile file(path);
  Sha256 hash;
  for (size_t start = 0; start < file.bytes().size(); start += kBlock) {
    const std::string_view block = file.bytes().substr(start, kBlock);
    hash.add(block);
    MappedFile::release(block);
  }
  return hash.finish();
}

}  // namespace

std::string cache_key(const Recipe& recipe, const std::vector<Source>& sources) {
  Key key;
  // Another build may read or tokenise differently, and nobody has to remember to say so.
  const fs::path program = "/proc/self/exe";
  std::error_code ignored;
  key.add(fs::file_size(program, ignored), fs::last_write_time(program, ignored).time_since_epoch().count());
  const Config& config = recipe.config();
  key.add(recipe.fingerprint(), config.input_feature, config.output_feature, config.prompt, config.preprocessing,
          config.random_seed);
  for (const Source& source : sources)
    key.add(source.name, source.given, source.named, source.selected, content_hash(source.path));
  return key.finish();
}

}  // namespace finetune
