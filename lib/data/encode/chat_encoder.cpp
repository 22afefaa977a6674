#include <algorithm>

#include "base/error.h"
#include "data/encode/encoder.h"
#include "data/encode/missing.h"
#include "data/split/order.h"
#include "text/chat.h"
#include "text/jinja/from_json.h"

namespace finetune {
namespace {

static_assert(EncodedChat::kIgnored == kNoLabel);

OrderedJson to_json(const Cell& cell) {
  if (cell.missing()) return nullptr;
  if (cell.kind == Cell::Kind::Text) return cell.text;
  OrderedJson value = jinja::parse_exactly(cell.text);
  if (value.is_discarded()) throw InputError("the conversation holds an infinite number. Write it as text.");
  return value;
}

// TRL's names need no settings.
bool may_be_trl(const ChatConfig& chat) {
  return !chat.completion_column && (chat.column == "messages" || chat.column == "prompt");
}

// The config's columns as the table has them.
ChatConfig find_columns(const Recipe& recipe, const Table& table, bool answered) {
  ChatConfig chat = recipe.config().prompt.chat.value_or(ChatConfig());
  if (may_be_trl(chat) && table.in_any_file("prompt") && (!answered || table.in_any_file("completion")) &&
      (chat.column == "prompt" || !table.in_any_file(chat.column))) {
    chat.column = "prompt";
    chat.completion_column = "completion";
  }
  table.require(chat.column, "prompt.chat.column");
  if (answered && chat.completion_column) table.require(*chat.completion_column, "prompt.chat.completion_column");
  return chat;
}

Conversation conversation_at(const Table& table, int64_t row, const ChatConfig& chat, bool answered) {
  const auto cell = [&](std::string_view name) { return to_json(table.at(row, table.index_of(name))); };
  ChatCells cells{cell(chat.column), cell("tools"), cell("system"), cell("chat_template_kwargs")};
  if (cells.tools.is_null()) cells.tools = cell("functions");  // OpenAI's older name
  if (chat.completion_column) {
    cells.is_prompt = true;
    cells.history = cell("history");
    if (answered) cells.completion = cell(*chat.completion_column);
  }
  return read_conversation(cells);
}

// Such columns say where a row is from, or what it is like.
bool is_bookkeeping(const std::string& name) {
  constexpr std::array kNames = {"id",
                                 "idx",
                                 "index",
                                 "uuid",
                                 "split",
                                 "source",
                                 "dataset",
                                 "category",
                                 "language",
                                 "lang",
                                 "model",
                                 "meta",
                                 "metadata",
                                 "score",
                                 "parallel_tool_calls",
                                 "__index_level_0__"};
  return name.ends_with("_id") || std::ranges::count(kNames, name) > 0;
}

void warn_of_other_columns(const Table& table, const ChatConfig& chat, Notices& notices) {
  constexpr std::string_view kAdvice = "If the model should see it, move its text into the conversation.";
  warn_of_unread_columns(
      table, [](const std::string& name) { return !is_bookkeeping(name); }, kAdvice, notices);
  for (const Table::Column& column : table.columns()) {
    if (chat.completion_column || column.name == chat.column ||
        (column.name != "history" && column.name != "completion"))
      continue;
    Rows rows = ascending(table.size());
    std::erase_if(rows, [&](int64_t row) { return table.at(row, table.index_of(column.name)).missing(); });
    if (!rows.empty())
      notices.warn(R"(Nothing reads the column "{}", in {}. {})", column.name, table.describe(rows), kAdvice);
  }
}

bool first_cell_holds_turns(const Table& table, const std::string& column) {
  for (int64_t row = 0; row < table.size(); ++row) {
    if (const Cell cell = table.at(row, table.index_of(column)); !cell.missing()) return holds_turns(cell.text);
  }
  return false;
}

bool has_chat_template(const ModelText& model) try {
  const ChatTemplate own(model.folder);
  return true;
} catch (const InputError&) {
  return false;
}

}  // namespace

std::vector<Table::Column> chat_columns(const ChatConfig& config) {
  std::vector<Table::Column> columns = {{config.column, true}};
  if (config.completion_column) columns.push_back({*config.completion_column});
  if (may_be_trl(config)) columns.insert(columns.end(), {{"prompt"}, {"completion"}});
  columns.insert(columns.end(),
                 {{"tools", true}, {"functions", true}, {"system"}, {"history"}, {"chat_template_kwargs"}});
  return columns;
}

std::optional<ChatConfig> implied_chat(const Recipe& recipe, const Table& table, Notices& notices) {
  const Config& config = recipe.config();
  if (config.prompt.chat || !config.output_feature) return std::nullopt;
  std::vector<std::string> columns = prompt_columns(config);
  columns.push_back(config.output_feature->column);
  std::erase_if(columns, [&](const std::string& column) { return !first_cell_holds_turns(table, column); });
  if (columns.size() == 2 && !config.prompt.text && !config.prompt.task && has_chat_template(recipe.model())) {
    notices.note("'{}' and '{}' hold messages, so they go through the chat template.", columns[0], columns[1]);
    return ChatConfig{columns[0], columns[1]};
  }
  for (const std::string& column : columns) {
    notices.warn(R"(The column "{}" looks like a conversation, but is used as JSON text. For a chat template, set )"
                 "prompt.chat.column, and prompt.chat.completion_column if the answer is apart.",
                 column);
  }
  return std::nullopt;
}

RowEncoder chat_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  const ChatConfig chat = find_columns(recipe, table, /*answered=*/true);
  drop_missing(chat.column, table, rows, notices);
  if (chat.completion_column) drop_missing(*chat.completion_column, table, rows, notices);
  warn_of_other_columns(table, chat, notices);
  return [&recipe, &table, &tokenizer = recipe.tokenizer(), chat](int64_t row) {
    auto [input_ids, labels, remarks, corrections] =
        recipe.chat_template().encode(conversation_at(table, row, chat, /*answered=*/true), tokenizer);
    Encoded result{.input_ids = std::move(input_ids),
                   .labels = std::move(labels),
                   .remarks = std::move(remarks),
                   .corrections = std::move(corrections)};
    result.cut_to(recipe.max_length());
    return result;
  };
}

RowEncoder chat_prompt_encoder(const Recipe& recipe, const Table& table) {
  const ChatConfig chat = find_columns(recipe, table, /*answered=*/false);
  return [&recipe, &table, &tokenizer = recipe.tokenizer(), chat](int64_t row) {
    Conversation conversation = conversation_at(table, row, chat, /*answered=*/false);
    OrderedJson& messages = conversation.messages;
    if (messages.size() > 1 && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
    return Encoded{tokenizer.encode(recipe.chat_template().render_prompt(conversation), Tokenizer::Specials::Omit)};
  };
}

}  // namespace finetune
