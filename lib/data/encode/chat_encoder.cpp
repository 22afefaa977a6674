#include <algorithm>

#include "base/error.h"
#include "data/encode/chat_rows.h"
#include "data/encode/encoder.h"
#include "data/split/order.h"
#include "text/chat.h"

namespace finetune {
namespace {

static_assert(EncodedChat::kIgnored == kNoLabel);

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
  return name.ends_with("_id") || name.starts_with("score_") || name.ends_with("_score") ||
         std::ranges::count(kNames, name) > 0;
}

void warn_of_other_columns(const Table& table, const ChatRows& chat, Notices& notices) {
  constexpr std::string_view kAdvice = "If the model should see it, move its text into the conversation.";
  // Templates name the columns that they want.
  const auto matters = [&](const std::string& name) {
    return chat.is_exchange() ? name == "system_prompt" : !is_bookkeeping(name);
  };
  warn_of_unread_columns(table, matters, kAdvice, notices);
  for (const Table::Column& column : table.columns()) {
    if (chat.reads(column.name) || (column.name != "history" && column.name != "completion")) continue;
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

}  // namespace

bool has_chat_template(const ModelText& model) try {
  const ChatTemplate own(model.folder);
  return true;
} catch (const InputError&) {
  return false;
}

std::optional<ChatConfig> implied_chat(const Recipe& recipe, const Table& table, Notices& notices) {
  const Config& config = recipe.config();
  if (!config.prompt.needs_features() || !config.output_feature) return std::nullopt;
  std::vector<std::string> columns = prompt_columns(config);
  columns.push_back(config.output_feature->column);
  const std::vector<std::string> both = columns;
  std::erase_if(columns, [&](const std::string& column) { return !first_cell_holds_turns(table, column); });
  // Beside messages, a label or one side of a pair may be plain text.
  const size_t least = config.trainer.type == TrainerType::Finetune && !config.classifies() ? 2 : 1;
  if (columns.size() >= least && config.prompt.empty() && has_chat_template(recipe.model())) {
    notices.note("'{}' and '{}' hold messages, so they go through the chat template.", both[0], both[1]);
    return ChatConfig{both[0], both[1]};
  }
  for (const std::string& column : columns) {
    notices.warn(R"(The column "{}" looks like a conversation, but is used as JSON text. For a chat template, set )"
                 "prompt.chat.column, and prompt.chat.completion_column if the answer is apart.",
                 column);
  }
  return std::nullopt;
}

RowEncoder chat_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  const ChatRows chat(recipe.config(), table, /*answered=*/true);
  chat.drop_incomplete(rows, notices);
  warn_of_other_columns(table, chat, notices);
  const auto encode = [&recipe, &tokenizer = recipe.tokenizer()](const Conversation& conversation) {
    auto [input_ids, labels, remarks, corrections] = recipe.chat_template().encode(conversation, tokenizer);
    Encoded result{.input_ids = std::move(input_ids),
                   .labels = std::move(labels),
                   .remarks = std::move(remarks),
                   .corrections = std::move(corrections)};
    result.cut_to(recipe.max_length());
    return result;
  };
  return [encode, chat](int64_t row) {
    const std::vector<Conversation> conversations = chat.answered(row);
    Encoded result = encode(conversations.front());
    if (conversations.size() > 1) result.rest.push_back(encode(conversations.back()));
    result.text = chat.label(row);
    return result;
  };
}

RowEncoder chat_prompt_encoder(const Recipe& recipe, const Table& table) {
  return [&recipe, &tokenizer = recipe.tokenizer(),
          chat = ChatRows(recipe.config(), table, /*answered=*/false)](int64_t row) {
    return Encoded{tokenizer.encode(recipe.chat_template().render_prompt(chat.prompt(row)), Tokenizer::Specials::Omit)};
  };
}

}  // namespace finetune
