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

Conversation conversation_at(const Table& table, int64_t row, const std::string& column) {
  const auto cell = [&](std::string_view name) { return table.at(row, table.index_of(name)); };
  const Cell tools = cell("tools").missing() ? cell("functions") : cell("tools");
  return read_conversation(to_json(cell(column)), to_json(tools));
}

std::string required_column(const Recipe& recipe, const Table& table) {
  std::string column = recipe.config().prompt.chat.value_or(ChatConfig()).column;
  table.require(column, "prompt.chat.column");
  return column;
}

}  // namespace

// OpenAI's files had "functions" before they had "tools".
std::vector<Table::Column> chat_columns(const ChatConfig& config) {
  return {{config.column, true}, {"tools", true}, {"functions", true}};
}

RowEncoder chat_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  const std::string column = required_column(recipe, table);
  drop_missing(column, table, rows, notices);
  return [&recipe, &table, &tokenizer = recipe.tokenizer(), column](int64_t row) {
    EncodedChat chat = recipe.chat_template().encode(conversation_at(table, row, column), tokenizer);
    Encoded result{std::move(chat.input_ids), std::move(chat.labels)};
    result.cut_to(recipe.max_length());
    return result;
  };
}

RowEncoder chat_prompt_encoder(const Recipe& recipe, const Table& table) {
  return [&recipe, &table, &tokenizer = recipe.tokenizer(), column = required_column(recipe, table)](int64_t row) {
    Conversation conversation = conversation_at(table, row, column);
    OrderedJson& messages = conversation.messages;
    if (messages.size() > 1 && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
    return Encoded{tokenizer.encode(recipe.chat_template().render_prompt(conversation), Tokenizer::Specials::Omit)};
  };
}

}  // namespace finetune
