#pragma once

#include <map>

#include "base/json.h"

namespace finetune::pictures {

// A model's processor_config.json and preprocessor_config.json.
struct ProcessorFiles {
  explicit ProcessorFiles(const fs::path& model);

  // The image processor's class, without the "Fast" or "Pil" that names a backend. Empty if there is none.
  std::string type() const;

  fs::path folder;
  Fields processor;
  Fields image;  // nested in the first file, or else all of the second
};

// An image processor's settings: the class's defaults, under the files' values, under the user's overrides.
// Keys may be dotted. A bad value is a ConfigError if the user gave the value, and otherwise an InputError.
class ProcessorSettings {
 public:
  ProcessorSettings(ProcessorFiles files, Json defaults, const std::vector<std::string>& overridable,
                    const Json& overrides);

  const Json& values() const { return values_; }
  const Json& overrides() const { return overrides_; }
  const ProcessorFiles& files() const { return files_; }

  Json value(const std::string& key) const;
  bool flag(const std::string& key) const;
  int64_t whole(const std::string& key, int64_t least, int64_t most) const;
  // For a flag of which only one value is implemented.
  void require(const std::string& key, bool wanted) const;
  [[noreturn]] void fail(const std::string& key, const std::string& problem) const;

  // The side of a view's square grid of tokens, whose number is a setting of the whole processor.
  int64_t grid_side(const std::string& key, int64_t usual_tokens) const;
  // A token that the tokenizer's files may name, such as boi_token.
  std::string token(const std::string& name, const std::string& usual) const;

 private:
  ProcessorFiles files_;
  Json values_;
  Json overrides_ = Json::object();
  std::map<std::string, std::string> tokens_;
};

}  // namespace finetune::pictures
