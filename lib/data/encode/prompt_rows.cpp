#include "data/encode/prompt_rows.h"

#include "data/encode/chat_rows.h"
#include "data/encode/markers.h"
#include "data/encode/missing.h"
#include "data/encode/truncation.h"

namespace finetune {
namespace {

OrderedJson cells_of(const Table& table, int64_t row) {
  OrderedJson cells = OrderedJson::object();
  for (size_t column = 0; column < table.columns().size(); ++column) {
    const Cell cell = table.at(row, column);
    if (cell.missing()) continue;
    const OrderedJson value = cell.kind == Cell::Kind::Json
                                  ? OrderedJson::parse(cell.text, nullptr, /*allow_exceptions=*/false)
                                  : OrderedJson(cell.text);
    cells[table.columns()[column].name] = value.is_discarded() ? OrderedJson(cell.text) : value;
  }
  return cells;
}

}  // namespace

PromptRow PromptRow::of(const Examples& examples, int64_t row) {
  OrderedJson stored = OrderedJson::parse(examples.tag(row).text);
  return {stored[0], stored[1].is_null() ? std::nullopt : std::optional(stored[1].get<std::string>()), stored[2]};
}

RowEncoder prompt_row_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices) {
  const Config& config = recipe.config();
  const std::optional<FeatureConfig>& output = config.output_feature;
  const bool has_targets = output && table.in_any_file(output->column);
  if (has_targets) handle_missing(*output, table, rows, notices);
  RowEncoder prompts = choose_prompt_encoder(
      recipe, table, std::min(recipe.max_length() - 1, longest_prompt_to_answer(recipe)), notices);
  std::optional<ChatRows> chat;
  if (config.prompt.chat && !table.in_any_file("input_ids")) chat.emplace(config, table, /*answered=*/false);

  return [&recipe, &table, &output, has_targets, prompts = std::move(prompts), chat,
          eos = Markers(recipe).eos()](int64_t row) {
    Encoded result = prompts(row);
    OrderedJson target = chat ? chat->answer_text(row) : OrderedJson();
    if (has_targets && target.is_null()) target = table.at(row, table.index_of(output.value().column)).text;
    result.text = dump_json(
        OrderedJson::array({cells_of(table, row), target, chat ? chat->prompt(row).messages : OrderedJson()}));
    result.labels.assign(result.input_ids.size(), kNoLabel);
    result.input_ids.push_back(eos);
    result.labels.push_back(eos);
    result.cut_to(recipe.max_length());
    return result;
  };
}

}  // namespace finetune
