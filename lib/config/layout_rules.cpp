#include "config/layout_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "config/names.h"

namespace finetune {
namespace {

constexpr const char* kUnmatchedBrace =
    "has an unmatched brace. Write {column} for a cell, and {{ or }} for a brace itself.";

// The names in a template's {fields}. No value if a brace is unmatched.
std::optional<std::set<std::string>> template_fields(std::string_view text) {
  std::set<std::string> fields;
  for (size_t at = 0; (at = text.find_first_of("{}", at)) != std::string_view::npos;) {
    if (at + 1 < text.size() && text[at + 1] == text[at]) {
      at += 2;
      continue;
    }
    const size_t end = text.find_first_of("{}", at + 1);
    if (text[at] == '}' || end == std::string_view::npos || text[end] == '{') return std::nullopt;
    const std::string_view field = text.substr(at + 1, end - at - 1);
    fields.emplace(field.substr(0, field.find_first_of(":!")));
    at = end + 1;
  }
  return fields;
}

class LayoutChecker {
 public:
  LayoutChecker(const Config& config, const std::string& section, const Node& root, Findings& findings)
      : config_(config), prompt_(config.prompt), section_(section), root_(root), findings_(findings) {}

  void check_features() {
    const auto& input = config_.input_feature;
    const auto& output = config_.output_feature;
    for (const auto& [list, given] :
         {std::pair{"input_features", input.has_value()}, {"output_features", output.has_value()}}) {
      if (given || !prompt_.needs_features()) continue;
      error(list,
            fmt::format("is required. Add `{}: [{{name: COLUMN, type: text}}]`, or set prompt.chat.column.", list));
    }
    if (input && output && input->column == output->column && prompt_.empty()) {
      findings_.warning(origin("output_features"),
                        "is the input's column, which teaches the model to copy its prompt. To train on the text "
                        "itself, set prompt.text.column in place of the features.");
    }
    const TrainerConfig& trainer = config_.trainer;
    if (trainer.objective().supervised()) return;
    const std::string message =
        fmt::format("cannot be combined with `trainer.type: {}`. Use `finetune`.", name_of(trainer.type));
    if (config_.classifies()) error("output_features.0.type", message);
    if (prompt_.document_column) error("prompt.text", message);
    if (trainer.compares_answers() && output && output->column == trainer.preference.rejected_column) {
      error("output_features", "is trainer.rejected_column too. Name the column of the chosen answer.");
    }
  }

  void check_template() {
    const char* key = prompt_.text ? "prompt.template" : "prompt.task";
    if (prompt_.chat && (prompt_.text || prompt_.task)) {
      error(key,
            "cannot be combined with prompt.chat, where the chat template makes the prompt. Remove one, or move "
            "the text to prompt.chat.user.");
    }
    if (prompt_.document_column && (prompt_.text || prompt_.task || prompt_.chat || config_.classifies())) {
      error("prompt.text", "trains on whole documents, which have no prompt and no label. Remove it, or those.");
    }
    if (const std::string problem = prompt_.text ? template_problem(*prompt_.text) : ""; !problem.empty())
      error("prompt.template", problem);
  }

  void check_no_input_template() {
    if (!prompt_.no_input_template) return;
    constexpr const char* kKey = "prompt.no_input_template";
    const std::optional<std::string>& full = prompt_.chat ? prompt_.chat->user : prompt_.text;
    if (!full) return error(kKey, "stands in for prompt.template or prompt.chat.user. Add one, or remove this.");
    const auto own = template_fields(*prompt_.no_input_template);
    const auto all = template_fields(*full);
    if (!own) return error(kKey, kUnmatchedBrace);
    if (all && (own->empty() || own == all || !std::ranges::includes(*all, *own)))
      error(kKey, "must name some of the full template's columns, and not all. Leave out those that may be empty.");
  }

  void check_exchange() {
    if (!prompt_.chat) return;
    const ChatConfig& chat = *prompt_.chat;
    check_turn("system", chat.system, /*needs_column=*/false);
    check_turn("user", chat.user, /*needs_column=*/true);
    check_turn("assistant", chat.assistant, /*needs_column=*/true);
    if (!chat.user && (chat.system || chat.assistant)) {
      error("prompt.chat.user", R"(is required beside `system` and `assistant`. Write it like "{question}".)");
    }
    if (chat.user && (chat.column != "messages" || chat.completion_column)) {
      error("prompt.chat.user", "takes the place of `column` and `completion_column`. Remove it, or those.");
    }
    if (chat.user && !chat.assistant && !config_.output_feature && !config_.trainer.samples_answers()) {
      error("prompt.chat.assistant", R"(is required beside `user`. Write it like "{answer}".)");
    }
  }

 private:
  Origin origin(std::string_view key) const { return origin_of(root_, join_key(section_, key)); }
  void error(std::string_view key, std::string_view message) { findings_.error(origin(key), message); }

  void check_turn(const std::string& role, const std::optional<std::string>& text, bool needs_column) {
    if (!text) return;
    const auto fields = template_fields(*text);
    if (!fields) return error("prompt.chat." + role, kUnmatchedBrace);
    if (fields->empty() && needs_column) {
      error("prompt.chat." + role, R"(names no column. Write it like "{COLUMN}", with the quotes.)");
    }
  }

  std::string template_problem(const std::string& text) const {
    const auto fields = template_fields(text);
    if (!fields) return kUnmatchedBrace;
    if (prompt_.task && !fields->contains("__task__")) return "does not use prompt.task. Add {__task__} to it.";
    if (!prompt_.task && fields->contains("__task__")) return "uses {__task__}. Set prompt.task too.";
    if (fields->contains("__context__")) return "uses {__context__}, but retrieval is not supported. Remove it.";
    if (fields->size() == fields->count("__task__")) {
      return "names no column, so every row would get the same prompt. Add {COLUMN} or {__sample__} to it.";
    }
    if (config_.output_feature && fields->contains(config_.output_feature->column)) {
      return fmt::format(
          "names the output column, so the prompt would hold the answer. Remove {{{}}}: the answer is "
          "appended to the prompt.",
          config_.output_feature->column);
    }
    return {};
  }

  const Config& config_;
  const PromptConfig& prompt_;
  const std::string& section_;
  const Node& root_;
  Findings& findings_;
};

}  // namespace

void check_layout(const Config& config, const std::string& section, const Node& root, Findings& findings) {
  LayoutChecker checker(config, section, root, findings);
  checker.check_features();
  checker.check_template();
  checker.check_no_input_template();
  checker.check_exchange();
}

}  // namespace finetune
