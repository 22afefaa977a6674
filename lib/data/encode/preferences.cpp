#include "data/encode/preferences.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/missing.h"
#include "data/split/keys.h"

namespace finetune {
namespace {

Role role_of_label(std::string_view cell, const std::string& column) {
  if (const std::optional<bool> good = read_truth(cell)) return *good ? Role::Desirable : Role::Undesirable;
  throw InputError("'{}' is {}. Write true for a good answer, and false for a bad one.", column, excerpt(cell));
}

std::string margin_text(const TrainerConfig& trainer, const Table& table, int64_t row) {
  const std::optional<std::string>& column = trainer.preference.margin_column;
  if (!trainer.objective().reward_model() || !column || !table.in_any_file(*column)) return {};
  const std::string_view text = trim(table.at(row, table.index_of(*column)).text);
  if (read_number(text)) return std::string(text);
  throw InputError("'{}' is {}. Give every pair a number, or write `margin_column: null` under trainer.", *column,
                   excerpt(text));
}

}  // namespace

void add_other_names(std::vector<Table::Column>& columns) {
  for (const std::vector<std::string>& names :
       {kChosenNames, kRejectedNames, kVerdictNames, {"messages", "input.messages"}, {"tools", "input.tools"}}) {
    for (Table::Column& column : columns) {
      if (column.name == names[0]) column.other_names.assign(names.begin() + 1, names.end());
    }
  }
}

void check_for_preferences(const Recipe& recipe, const Table& table, Notices& notices) {
  const Config& config = recipe.config();
  if (config.classifies() || config.prompt.document_column) return;
  // Beside an answer of another name, such as a summary, `label` is likelier to describe the prompt.
  const std::string answer = config.output_feature ? ascii_lower(config.output_feature->column) : "completion";
  const bool may_be_judged = answer == "completion" || answer == "response" || answer == "output";
  for (const auto& [name, rows] : table.unread()) {
    const std::string word = ascii_lower(trim(name));
    const bool judges =
        (word == "kto_tag" || (word == "label" && may_be_judged)) && rows.truths + rows.falsehoods == rows.rows;
    if (judges && rows.falsehoods > 0) {
      refuse_unread_column(
          recipe, table, name, rows,
          fmt::format("It marks {} of the answers as bad, and those would be learned too. Set trainer.type to kto.",
                      rows.falsehoods));
    }
    if (std::ranges::count(kRejectedNames, word) > 0)
      notices.note(
          "The rows are preference pairs, and {} is not used. To learn from both answers, set trainer.type to dpo.",
          excerpt(name));
  }
}

double margin_of(const Tag& chosen) { return read_number(chosen.text).value_or(0); }

std::vector<Table::Column> preference_columns(const TrainerConfig& trainer) {
  if (!trainer.compares_answers()) return {};
  std::vector<Table::Column> columns = token_pair_columns();
  if (!trainer.preference.rejected_column.empty()) columns.push_back({trainer.preference.rejected_column});
  if (trainer.objective().verdicts()) columns.push_back({trainer.preference.label_column});
  if (trainer.objective().reward_model() && trainer.preference.margin_column)
    columns.push_back({*trainer.preference.margin_column});
  return columns;
}

Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row) {
  const std::string& column = trainer.preference.rejected_column;
  return trainer.compares_answers() && !column.empty() ? table.at(row, table.index_of(column)) : Cell();
}

RowEncoder with_roles(RowEncoder answers, const TrainerConfig& trainer, const std::string& rejected_column,
                      const Table& table, Rows& rows, Notices& notices) {
  const std::string& label_column = trainer.preference.label_column;
  const bool kto = trainer.objective().verdicts();
  if (kto && !table.in_any_file(rejected_column)) {
    table.require(label_column, "trainer.label_column");
    drop_missing(label_column, table, rows, notices);
  } else if (kto && table.in_any_file(label_column)) {
    const Rows neither =
        rows_without(table, table.index_of(label_column), rows_without(table, table.index_of(rejected_column), rows));
    if (!neither.empty()) {
      throw InputError("{}: it has neither '{}' nor '{}'. Give it one.", table.where(neither[0]), rejected_column,
                       label_column);
    }
  } else {
    table.require(rejected_column, "trainer.rejected_column");
    drop_missing(rejected_column, table, rows, notices);
  }

  return [answers = std::move(answers), &table, &trainer, &label_column, kto](int64_t row) {
    Encoded result = answers(row);
    const Cell label = kto ? table.at(row, table.index_of(label_column)) : Cell();
    if (result.rest.empty() && label.missing()) {
      throw InputError("it is one example, not a pair. Tokenised pairs have prompt_ids, chosen_ids and rejected_ids.");
    }
    if (result.rest.empty()) {
      result.role = role_of_label(label.text, label_column);
      return result;
    }
    result.role = Role::Chosen;
    result.text = margin_text(trainer, table, row);
    result.rest[0].role = Role::Rejected;
    if (!label.missing()) {
      result.remarks.push_back({fmt::format("The column \"{}\" is not used beside a rejected answer", label_column),
                                "Keep only one.", false});
    }
    if (result.input_ids == result.rest[0].input_ids) {
      result.dropped = result.target_cut ? "whose chosen and rejected answers are equal once truncated"
                                         : "whose chosen and rejected answers are equal";
    }
    return result;
  };
}

}  // namespace finetune
