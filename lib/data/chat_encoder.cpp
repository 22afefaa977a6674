#include "base/error.h"
#include "data/encoder.h"
#include "data/missing.h"
#include "text/chat.h"

namespace finetune {
namespace {

static_assert(EncodedChat::kIgnored == kNoLabel);

OrderedJson to_json(const Cell& cell) {
  if (cell.missing()) return nullptr;
  if (cell.kind == Cell::Kind::Text) return cell.text;
  OrderedJson value = OrderedJson::parse(cell.text, nullptr, false);  // the readers have bounded its depth
  if (value.is_discarded()) throw InputError("the conversation holds an infinite number. Write it as text.");
  return value;
}

}  // namespace

// OpenAI's files had "functions" before they had "tools".
std::vector<Table::Column> chat_columns(const ChatConfig& config) {
  return {{config.column, true}, {"tools", true}, {"functions", true}};
}

RowEncoder chat_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  const std::string column = recipe.config().prompt.chat.value_or(ChatConfig()).column;
  table.require(column, "prompt.chat.column");
  drop_missing(column, table, rows, notices);
  return [&recipe, &table, &tokenizer = recipe.tokenizer(), column](int64_t row) {
    const auto cell = [&](std::string_view name) { return table.at(row, table.index_of(name)); };
    const Cell tools = cell("tools").missing() ? cell("functions") : cell("tools");
    EncodedChat chat =
        recipe.chat_template().encode(read_conversation(to_json(cell(column)), to_json(tools)), tokenizer);
    Encoded result{std::move(chat.input_ids), std::move(chat.labels)};
    result.cut_to(recipe.max_length());
    return result;
  };
}

}  // namespace finetune
