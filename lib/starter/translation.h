#pragma once

#include <set>

#include "starter/draft.h"

namespace finetune {

// Another tool's config on its way to ours. Each of its keys ends up carried over, not needed, or listed with a reason.
class Translation {
 public:
  struct Rename {
    const char* theirs;
    const char* ours;
  };
  struct Dataset {
    std::string path;
    OrderedJson layout;  // as RowLayout::keys
  };

  Translation(OrderedJson theirs, fs::path file) : theirs_(std::move(theirs)), file_(std::move(file)) {}

  // The value of a dotted key, which then counts as dealt with; null if it is absent.
  OrderedJson take(const std::string& key);
  // Likewise, for a scalar.
  std::string take_text(const std::string& key, const std::string& fallback = "");
  bool take_flag(const std::string& key) { return take(key) == true; }
  // Without taking it.
  OrderedJson peek(const std::string& key) const;

  // Sets our key for theirs; but if the config would then be invalid, lists theirs with the cause.
  void carry(const std::string& theirs, const std::string& ours, OrderedJson value);
  void carry(std::initializer_list<Rename> renames);
  void drop(const std::string& key, const std::string& reason);
  void remark(std::string sentence) { draft.header.push_back(std::move(sentence)); }

  // Both tools read paths from the working directory, where their configs usually lie too. Nothing if it is in neither.
  std::optional<std::string> find_local(const std::string& path) const;
  // After this the draft is a valid config, which `carry` needs.
  void set_model_and_data(const std::string& base, const std::vector<Dataset>& datasets, const ConfigSource& flags);
  // `key` gives the share of the rows that is for validation.
  void hold_out(const std::string& key);
  // Hugging Face's TrainingArguments, which both tools pass on under these keys.
  void carry_optimizer(const std::string& optimizer_key, const std::string& scheduler_key,
                       const std::string& usual_scheduler);

  Draft finish(const char* tool) &&;

  Draft draft;

 private:
  void list_rest(const OrderedJson& value, const std::string& key, std::vector<std::string>& rest) const;

  OrderedJson theirs_;
  fs::path file_;
  std::set<std::string> taken_;
};

void translate_axolotl(Translation& theirs, const ConfigSource& flags);
void translate_llama_factory(Translation& theirs, const ConfigSource& flags);

// Reads an Axolotl or LLaMA-Factory config.
Draft translate_config(const std::string& file, const ConfigSource& flags);

}  // namespace finetune
