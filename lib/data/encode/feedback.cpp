#include "data/encode/feedback.h"

#include "data/encode/chat_rows.h"
#include "data/encode/raw_rows.h"

namespace finetune {
namespace {

Role role_of_label(std::string_view cell, const std::string& column) {
  if (const std::optional<bool> good = read_truth(cell)) return *good ? Role::Desirable : Role::Undesirable;
  throw InputError("'{}' is {}. Write true for a good answer, and false for a bad one.", column, excerpt(cell));
}

std::string margin_text(const TrainerConfig& trainer, const Table& table, int64_t row) {
  const std::optional<std::string>& column = trainer.preference.margin_column;
  if (!trainer.objective().reward_model() || !column || !table.in_any_file(*column)) return {};
  const std::string_view text = trim(table.cell(row, *column).text);
  if (read_number(text)) return std::string(text);
  throw InputError("'{}' is {}. Give every pair a number, or write `margin_column: null` under trainer.", *column,
                   excerpt(text));
}

}  // namespace

void add_preference_columns(const TrainerConfig& trainer, std::vector<Table::Column>& columns) {
  const PreferenceConfig& preference = trainer.preference;
  columns.insert(columns.end(), {{"prompt_ids", true}, {kChosenIds, true}, {kRejectedIds, true}});
  if (!preference.rejected_column.empty()) columns.push_back({preference.rejected_column});
  if (trainer.objective().verdicts()) columns.push_back({preference.label_column});
  if (trainer.objective().reward_model() && preference.margin_column) columns.push_back({*preference.margin_column});
  for (const std::vector<std::string>& names :
       {kChosenNames, kRejectedNames, {"label", "kto_tag"}, {"messages", "input.messages"}, {"tools", "input.tools"}}) {
    for (Table::Column& column : columns) {
      if (column.name == names[0]) column.other_names.assign(names.begin() + 1, names.end());
    }
  }
}

void check_for_preferences(const RawRows& raw) {
  const Config& config = raw.config();
  if (config.classifies()) return;
  // Beside an answer of another name, such as a summary, `label` is likelier to describe the prompt.
  const std::string answer = config.output_feature ? ascii_lower(config.output_feature->column) : "completion";
  const bool may_be_judged = answer == "completion" || answer == "response" || answer == "output";
  for (const auto& [name, rows] : raw.table.unread()) {
    const std::string word = ascii_lower(trim(name));
    const bool judges =
        (word == "kto_tag" || (word == "label" && may_be_judged)) && rows.truths + rows.falsehoods == rows.rows;
    if (judges && rows.falsehoods > 0) {
      raw.refuse_unread(
          name, rows,
          fmt::format("It marks {} of the answers as bad, and those would be learned too. Set trainer.type to kto.",
                      rows.falsehoods));
    }
    if (std::ranges::count(kRejectedNames, word) > 0)
      raw.notices.note(
          "The rows are preference pairs, and {} is not used. To learn from both answers, set trainer.type to dpo.",
          excerpt(name));
  }
}

Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row) {
  const std::string& column = trainer.preference.rejected_column;
  return trainer.compares_answers() && !column.empty() ? table.cell(row, column) : Cell();
}

RowEncoder with_roles(RowEncoder answers, const std::string& rejected_column, const RawRows& raw) {
  const TrainerConfig& trainer = raw.config().trainer;
  const Table& table = raw.table;
  const std::string& label_column = trainer.preference.label_column;
  const bool kto = trainer.objective().verdicts();
  if (kto && !table.in_any_file(rejected_column)) {
    table.require(label_column, "trainer.label_column");
    raw.drop_missing(label_column);
  } else if (kto && table.in_any_file(label_column)) {
    for (const int64_t row : raw.without(rejected_column)) {
      if (!table.cell(row, label_column).missing()) continue;
      throw InputError("{}: the row has neither '{}' nor '{}'. Add one.", table.where(row), rejected_column,
                       label_column);
    }
  } else {
    table.require(rejected_column, "trainer.rejected_column");
    raw.drop_missing(rejected_column);
  }

  return [answers = std::move(answers), &table, &trainer, &label_column, kto](int64_t row) {
    Encoded result = answers(row);
    const Cell label = kto ? table.cell(row, label_column) : Cell();
    if (result.rest.empty()) {
      if (label.missing())
        throw InputError(
            "the row is one example, not a pair. Tokenised pairs have prompt_ids, chosen_ids and rejected_ids.");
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

PromptRow PromptRow::of(const Examples& examples, int64_t row) {
  OrderedJson stored = OrderedJson::parse(examples.tag(row).text);
  return {stored[0], stored[1].is_null() ? std::nullopt : std::optional(stored[1].get<std::string>()), stored[2]};
}

RowEncoder prompt_row_encoder(const RawRows& raw) {
  const Recipe& recipe = raw.recipe;
  const Config& config = raw.config();
  Table& table = raw.table;
  const std::optional<FeatureConfig>& output = config.output_feature;
  const bool has_targets = output && table.in_any_file(output->column);
  if (has_targets) raw.handle_missing(*output);
  RowEncoder prompts = choose_prompt_encoder(
      recipe, table, std::min(recipe.max_length() - 1, longest_prompt_to_answer(recipe)), raw.notices);
  std::optional<ChatRows> chat;
  if (config.prompt.chat && !table.in_any_file("input_ids")) chat.emplace(raw, /*answered=*/false);

  return [&recipe, &table, &output, has_targets, prompts = std::move(prompts), chat,
          eos = Markers(recipe).eos()](int64_t row) {
    Encoded result = prompts(row);
    OrderedJson target = chat ? chat->answer_text(row) : OrderedJson();
    if (has_targets && target.is_null()) target = table.cell(row, output.value().column).text;
    OrderedJson turns = chat ? chat->prompt(row).messages : OrderedJson();
    for (OrderedJson& turn : turns) {
      if (!result.pictures.empty() && turn["content"].is_string()) turn["content"] = readable_content(turn["content"]);
    }
    if (!result.pictures.empty() &&
        std::ranges::count(recipe.config().trainer.reinforcement.rewards, RewardType::Model, &RewardConfig::type) > 0)
      throw InputError("the row has a picture, which a reward of `type: model` would not see. Use other rewards.");
    result.text = dump_json(OrderedJson::array({table.record(row), target, turns}));
    result.labels.assign(result.input_ids.size(), kNoLabel);
    result.input_ids.push_back(eos);
    result.labels.push_back(eos);
    result.cut_to(recipe.max_length());
    return result;
  };
}

}  // namespace finetune
