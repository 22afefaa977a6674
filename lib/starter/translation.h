#pragma once

#include <set>

#include "starter/draft.h"

namespace finetune {

// Translates another tool's config into `draft`. Each of the tool's keys ends up carried over, not needed, dropped with
// a reason, or refused.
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

  // The value of a dotted key, or null. Marks the key as handled.
  OrderedJson take(const std::string& key);
  // take() for a scalar, as text.
  std::string take_text(const std::string& key, const std::string& fallback = "");
  bool take_flag(const std::string& key) { return take(key) == true; }
  // Takes the key only if it has one of these values.
  void accept(const std::string& key, const std::vector<OrderedJson>& values);
  // The value, without marking the key as handled.
  OrderedJson peek(const std::string& key) const;
  // Whether a flag sets our key.
  bool is_given(std::string_view ours) const;

  // Sets our key in place of theirs. If the config would then be invalid, their key is dropped or refused instead.
  void carry(const std::string& theirs, const std::string& ours, OrderedJson value);
  void carry(std::initializer_list<Rename> renames);
  // Leaves out, with a warning, a key that changes neither the rows nor the loss.
  void drop(const std::string& key, const std::string& reason);
  // Refuses a key without which the data or the loss would differ.
  void refuse(const std::string& key, const std::string& reason);
  // Records a difference between the two tools that no key causes.
  void differ(const std::string& sentence);

  // Looks for a path in the working directory, as both tools do, and then beside the config.
  std::optional<std::string> find_local(const std::string& path) const;
  // Makes the draft a valid config, which `carry` needs.
  void set_model_and_data(const std::string& base_key, const std::string& revision_key, std::vector<Dataset> training,
                          const std::vector<Dataset>& held_out);
  // `key` gives the share of the rows that is for validation.
  void hold_out(const std::string& key);

  // A ConfigError if any key was refused, unless the flags allow unknown keys.
  Draft finish(const char* tool) &&;

  // The objective that the draft has so far.
  const ObjectiveTraits& objective() const;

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

// Settings that both tools pass on to Transformers, under keys of their own.

// Also carries the learning rate, the seed and the run's length.
void carry_optimizer(Translation& theirs, const std::string& optimizer_key, const std::string& epochs_key);
// Call this after carry_optimizer.
void carry_schedule(Translation& theirs, const std::string& scheduler_key, const std::string& usual_scheduler);
// If the layout has conversations, gives it the chat template that the other tool calls `name`, under `key`.
// With `trims`, that tool's llama3 strips each turn's text.
void use_chat_format(Translation& theirs, const std::string& key, const std::string& name,
                     const std::string& base_model, bool trims, OrderedJson& layout);

void translate_axolotl(Translation& theirs);
void translate_llama_factory(Translation& theirs);

// Reads an Axolotl or LLaMA-Factory config.
Draft translate_config(const std::string& file, const ConfigSource& flags);

}  // namespace finetune
