#pragma once

#include <set>

#include "starter/draft.h"

namespace finetune {

// Another tool's config on its way to ours. Each of its keys ends up carried over, not needed, listed with a reason,
// or refused.
class Translation {
 public:
  struct Rename {
    const char* theirs;
    const char* ours;
  };
  struct Dataset {
    Paths paths;
    OrderedJson layout;  // as RowLayout::keys
    OrderedJson sample_size;
  };

  Translation(OrderedJson theirs, fs::path file, const ConfigSource& flags)
      : theirs_(std::move(theirs)), file_(std::move(file)), flags_(flags) {}

  // The value of a dotted key, which then counts as dealt with; null if it is absent.
  OrderedJson take(const std::string& key);
  // Likewise, for a scalar.
  std::string take_text(const std::string& key, const std::string& fallback = "");
  bool take_flag(const std::string& key) { return take(key) == true; }
  // Takes the key only if it has one of these values.
  void accept(const std::string& key, const std::vector<OrderedJson>& values);
  // Without taking it.
  OrderedJson peek(const std::string& key) const;
  // Whether a flag sets our key.
  bool is_given(std::string_view ours) const;

  // Sets our key for theirs; but if the config would then be invalid, gives theirs up with the cause.
  void carry(const std::string& theirs, const std::string& ours, OrderedJson value);
  void carry(std::initializer_list<Rename> renames);
  // For a key without which the same rows are learned under the same loss.
  void drop(const std::string& key, const std::string& reason);
  // For a key without which the data or the loss would differ.
  void refuse(const std::string& key, const std::string& reason);
  // For how the two tools differ where no key says so.
  void differ(const std::string& sentence);

  // Both tools read paths from the working directory, where their configs usually lie too. Nothing if it is in neither.
  std::optional<std::string> find_local(const std::string& path) const;
  // After this the draft is a valid config, which `carry` needs.
  void set_model_and_data(const std::string& base, std::vector<Dataset> training, const std::vector<Dataset>& held_out);
  // `key` gives the share of the rows that is for validation.
  void hold_out(const std::string& key);

  // A ConfigError if any key was refused, unless the flags allow unknown keys.
  Draft finish(const char* tool) &&;

  Draft draft;

 private:
  void give_up(const std::string& key, const std::string& reason);
  void set_datasets(const std::vector<Dataset>& datasets);
  void list_rest(const OrderedJson& value, const std::string& key, std::vector<std::string>& rest) const;

  OrderedJson theirs_;
  fs::path file_;
  const ConfigSource& flags_;
  std::set<std::string> taken_;
  std::vector<std::string> refused_;
};

void translate_axolotl(Translation& theirs);
void translate_llama_factory(Translation& theirs);

// Reads an Axolotl or LLaMA-Factory config.
Draft translate_config(const std::string& file, const ConfigSource& flags);

}  // namespace finetune
