#include "data/encode/preferences.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/missing.h"

namespace finetune {
namespace {

Role role_of_label(std::string_view cell, const std::string& column) {
  const std::string word = ascii_lower(trim(cell));
  if (word == "true" || word == "1" || word == "1.0" || word == "yes") return Role::Desirable;
  if (word == "false" || word == "0" || word == "0.0" || word == "no") return Role::Undesirable;
  throw InputError("'{}' is {}. Write true for a good answer, and false for a bad one.", column, excerpt(cell));
}

}  // namespace

std::vector<Table::Column> preference_columns(const TrainerConfig& trainer) {
  if (!trainer.compares_answers()) return {};
  std::vector<Table::Column> columns = token_pair_columns();
  if (!trainer.preference.rejected_column.empty()) columns.push_back({trainer.preference.rejected_column});
  if (trainer.type == TrainerType::Kto) columns.push_back({trainer.preference.label_column});
  return columns;
}

Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row) {
  const std::string& column = trainer.preference.rejected_column;
  return trainer.compares_answers() && !column.empty() ? table.at(row, table.index_of(column)) : Cell();
}

RowEncoder with_roles(RowEncoder answers, const TrainerConfig& trainer, const std::string& rejected_column,
                      const Table& table, Rows& rows, Notices& notices) {
  const std::string& label_column = trainer.preference.label_column;
  const bool kto = trainer.type == TrainerType::Kto;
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

  return [answers = std::move(answers), &table, &label_column, kto](int64_t row) {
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
