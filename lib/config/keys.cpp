#include "config/keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/strings.h"
#include "config/kinds.h"
#include "config/settings.h"
#include "config/unsupported.h"
#include "config/yaml.h"

namespace finetune {
namespace {

constexpr std::string_view kDataset = "datasets.0.";  // which stands for any of them

const UnsupportedKey* find_unsupported(std::string key) {
  if (key.starts_with(kDataset)) key.erase(0, kDataset.size());
  for (const UnsupportedKey& row : unsupported_keys()) {
    const bool open_ended = row.key.ends_with('*') && parent_key(row.key) == parent_key(key);
    if (open_ended ? key.starts_with(row.key.substr(0, row.key.size() - 1)) : key == row.key) return &row;
  }
  return nullptr;
}

bool is_harmless(const Node& node, const UnsupportedKey& row) {
  if (row.harmless == "*" || kinds::is_word(node, "null")) return true;
  if (!node.is_scalar()) return node.children.empty();
  const auto number = kinds::number(kinds::from(0)).read;
  const auto boolean = kinds::boolean().read;
  return std::ranges::any_of(split(row.harmless, '|'), [&](const std::string& word) {
    const Node other{.type = Node::Type::Scalar, .text = word};
    return kinds::is_word(node, word) || (number(node) && number(node) == number(other)) ||
           (boolean(node) && boolean(node) == boolean(other));
  });
}

class KeyChecker {
 public:
  KeyChecker(bool allow_unknown, Findings& findings) : allow_unknown_(allow_unknown), findings_(findings) {
    Config whole = config_with_all_sections();
    for (const Setting& setting : settings_of(whole)) {
      settings_.insert(setting.key);
      learn(setting.key);
    }
    for (const UnsupportedKey& row : unsupported_keys()) learn(row.key);
    sections_.insert("defaults.text");
  }

  void check_section(const Node& section, const std::string& key) {
    if (section.is_null()) return;
    if (key.ends_with("put_features")) {
      check_features(section, key);
    } else if (key == "datasets" || key == "trainer.rewards") {
      check_list(section, key);
    } else if (section.is_map()) {
      for (const Node& child : section.children) check_entry(child, key);
    } else {
      findings_.error(section.origin, fmt::format("must be a section with keys such as `{}`, not {}.",
                                                  names_in(key).at(0), section.brief()));
    }
  }

  // One line for each reason, however many keys share it.
  void note_unused() {
    for (const auto& [reason, origins] : unused_) {
      Origin origin = origins[0];
      for (size_t i = 1; i < origins.size(); ++i) origin.key += ", " + origins[i].key;
      findings_.note(origin, fmt::format("no effect here{}{}.", reason.empty() ? "" : "; ", reason));
    }
  }

 private:
  void learn(std::string_view key) {
    for (; !key.empty(); key = parent_key(key)) {
      if (!key.ends_with('*') && std::ranges::count(known_, key) == 0) known_.emplace_back(key);
      sections_.emplace(parent_key(key));
    }
  }

  std::vector<std::string> names_in(const std::string& section) const {
    std::vector<std::string> names;
    for (const std::string& key : known_) {
      if (parent_key(key) == section) names.push_back(key.substr(key.rfind('.') + 1));
    }
    if (section == "defaults") names.emplace_back("text");
    if (section == "defaults.text") names = {"preprocessing", "encoder", "decoder", "loss"};
    return names;
  }

  void check_features(const Node& list, const std::string& key) {
    if (!list.is_list()) {
      findings_.error(list.origin, "must be a list of one feature. Start its first line with `- `.");
      return;
    }
    if (list.children.size() > 1) {
      findings_.error(list.origin, fmt::format("has {} features, but a language model takes one input and one output. "
                                               "Keep one; prompt.template can join several columns.",
                                               list.children.size()));
    }
    if (!list.children.empty()) check_section(list.children[0], key + ".0");
  }

  void check_list(const Node& list, const std::string& key) {
    if (!list.is_list())
      return findings_.error(list.origin, "must be a list. Start each entry's first line with `- `.");
    for (const Node& entry : list.children) {
      if (entry.is_null()) findings_.error(entry.origin, "is empty. Fill it in, or remove it.");
      check_section(entry, key + ".0");
    }
  }

  void check_entry(const Node& node, const std::string& section) {
    const std::string key = join_key(section, node.name);
    if (node.name.empty() || node.name.find('.') != std::string::npos) {
      report_unknown(node, " In a file, write each part of a dotted key as a section of its own.");
    } else if (node.name.find(kNoBreakSpace) != std::string::npos) {
      findings_.error(node.origin, "holds a no-break space (U+00A0). Replace those with plain spaces.");
    } else if (sections_.contains(key)) {
      check_section(node, key);
    } else if (!settings_.contains(key)) {
      check_other(node, section);
    }
  }

  void check_other(const Node& node, const std::string& section) {
    const UnsupportedKey* row = find_unsupported(join_key(section, node.name));
    if (row == nullptr) {
      report_unknown(node, suggestion(node.name, section));
    } else if (is_harmless(node, *row)) {
      unused_[row->harmless == "*" ? row->reason : ""].push_back(node.origin);
    } else {
      const std::string usual = split(row->harmless, '|')[0];
      findings_.error(node.origin, fmt::format("{} cannot be obeyed: {}. Remove the key{}.", node.brief(), row->reason,
                                               usual.empty() ? "" : ", or set it to " + usual));
    }
  }

  // A longer or a near name in this section, else the same name in another.
  std::string suggestion(const std::string& name, const std::string& section) const {
    std::vector<std::string> longer;  // loss_type for dpo_loss_type, num_generations for grpo_num_generations
    for (const std::string& other : names_in(section)) {
      if (other.ends_with("_" + name) && name.find('_') != std::string::npos) longer.push_back("`" + other + "`");
    }
    if (!longer.empty()) return fmt::format(" Did you mean {}?", join(longer, " or "));
    if (const auto near = nearest(name, names_in(section))) return fmt::format(" Did you mean `{}`?", *near);
    std::vector<std::string> elsewhere;
    for (const std::string& key : known_) {
      if (key == name || (key.ends_with("." + name) && !key.starts_with(kDataset)))
        elsewhere.push_back("`" + key + "`");
    }
    if (!elsewhere.empty()) return fmt::format(" Did you mean {}?", join(elsewhere, " or "));
    for (const std::string& other : names_in(section)) {  // lora_alpha, num_epochs
      if (name.ends_with("_" + other)) return fmt::format(" Did you mean `{}`?", other);
    }
    return " docs/configuration.md lists the keys.";
  }

  void report_unknown(const Node& node, const std::string& hint) {
    if (allow_unknown_) {
      findings_.warning(node.origin, "unknown key, ignored." + hint);
    } else {
      findings_.error(node.origin, "unknown key." + hint + " To go on without it, pass --allow_unknown_keys.");
    }
  }

  bool allow_unknown_;
  Findings& findings_;
  std::set<std::string> settings_;
  std::set<std::string> sections_;
  std::vector<std::string> known_;  // settings and their sections first
  std::map<std::string, std::vector<Origin>> unused_;
};

}  // namespace

void check_keys(const Node& root, bool allow_unknown, Findings& findings) {
  KeyChecker checker(allow_unknown, findings);
  checker.check_section(root, "");
  checker.note_unused();
}

}  // namespace finetune
