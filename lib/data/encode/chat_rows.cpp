#include "data/encode/chat_rows.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/classes.h"
#include "data/encode/missing.h"
#include "data/encode/preferences.h"
#include "text/jinja/from_json.h"

namespace finetune {
namespace {

OrderedJson to_json(const Cell& cell) {
  if (cell.missing()) return nullptr;
  if (cell.kind == Cell::Kind::Text) return cell.text;
  OrderedJson value = jinja::parse_exactly(cell.text);
  if (value.is_discarded()) throw InputError("the conversation holds an infinite number. Write it as text.");
  return value;
}

std::optional<PromptTemplate> turn_template(const std::optional<std::string>& text) {
  return text ? std::optional(PromptTemplate(text, std::nullopt, "")) : std::nullopt;
}

// TRL's names need no settings.
bool may_be_trl(const ChatConfig& chat) { return chat.column == "messages" || chat.column == "prompt"; }

// The column that the config names for the answer, if any.
std::optional<std::string> named_answer(const Config& config) {
  const ChatConfig& chat = config.prompt.chat.value();
  const bool by_feature =
      chat.user ? !chat.assistant : config.classifies() || config.trainer.type != TrainerType::Finetune;
  if (chat.completion_column || !by_feature || !config.output_feature) return chat.completion_column;
  return config.output_feature->column;
}

// Whether an answer's cell repeats the prompt.
bool is_whole_conversation(const OrderedJson& answer) {
  if (!answer.is_array() && !(answer.is_string() && holds_turns(answer.get_ref<const std::string&>()))) return false;
  const OrderedJson role = read_conversation({answer}).messages[0]["role"];
  return role == "system" || role == "user";
}

void learn_only_from(size_t turn, Conversation& conversation) {
  for (size_t earlier = 0; earlier < turn; ++earlier) conversation.messages[earlier]["weight"] = 0;
  std::erase_if(conversation.pieces, [&](const auto& entry) { return entry.first < turn; });
}

}  // namespace

std::vector<Table::Column> chat_columns(const Config& config) {
  const ChatConfig& chat = config.prompt.chat.value();
  std::vector<Table::Column> columns;
  for (const auto& text : {chat.user, chat.system, chat.assistant}) {
    if (!text) continue;
    const PromptTemplate turn(text, std::nullopt, "");
    for (const std::string& column : turn.columns()) columns.push_back({column});
  }
  if (!chat.user) columns.push_back({chat.column, true});
  if (const auto answer = named_answer(config)) columns.push_back({*answer});
  if (config.output_feature && (config.classifies() || config.trainer.samples_answers()))
    columns.push_back({config.output_feature->column});
  const bool compares = config.trainer.compares_answers();
  if (!chat.user && may_be_trl(chat) && (compares || !chat.completion_column)) {
    columns.insert(columns.end(), {{"prompt"}, {"completion"}});
  }
  if (compares) columns.insert(columns.end(), {{"chosen"}, {"completion"}});
  columns.insert(columns.end(),
                 {{"tools", true}, {"functions", true}, {"system"}, {"history"}, {"chat_template_kwargs"}});
  return columns;
}

ChatRows::ChatRows(const Config& config, const Table& table, bool answered)
    : config_(config),
      table_(table),
      answer_(named_answer(config)),
      system_(turn_template(config.prompt.chat.value().system)),
      user_(turn_template(config.prompt.chat.value().user)),
      assistant_(turn_template(config.prompt.chat.value().assistant)) {
  const ChatConfig& chat = config.prompt.chat.value();
  const auto require = [&](const std::optional<PromptTemplate>& turn, const char* key) {
    for (const std::string& column : turn ? turn->columns() : std::vector<std::string>()) table.require(column, key);
  };
  require(system_, "prompt.chat.system");
  require(user_, "prompt.chat.user");
  if (answered) require(assistant_, "prompt.chat.assistant");

  find_columns(answered);
  if (turns_) table.require(*turns_, "prompt.chat.column");
  if (answer_ && (answered || (!turns_ && !user_))) {
    table.require(*answer_, chat.completion_column ? "prompt.chat.completion_column" : "the output feature");
  }
  if (answered && config.classifies()) table.require(config.output_feature.value().column, "the output feature");
}

// The config's, or else those of TRL's layouts.
void ChatRows::find_columns(bool answered) {
  const ChatConfig& chat = config_.prompt.chat.value();
  const bool compares = config_.trainer.compares_answers();
  for (const char* column : {"chosen", "completion"}) {
    if (compares && !answer_ && !assistant_ && table_.in_any_file(column)) answer_ = column;
  }
  if (!user_) turns_ = chat.column;
  if (turns_ && may_be_trl(chat) && (compares || !chat.completion_column)) {
    const bool completed = answer_ || !answered || table_.in_any_file("completion");
    if (table_.in_any_file("prompt") && completed && (chat.column == "prompt" || !table_.in_any_file(chat.column))) {
      turns_ = "prompt";
      answer_ = answer_.value_or("completion");
    }
    // The prompt may be implicit in a pair of whole conversations.
    if (compares && answer_ && !table_.in_any_file(*turns_)) turns_.reset();
  }
  if (turns_ == answer_ && compares) turns_.reset();
}

bool ChatRows::reads(const std::string& column) const {
  const auto names = [&](const std::optional<PromptTemplate>& turn) {
    return turn && std::ranges::count(turn->columns(), column) > 0;
  };
  return column == turns_ || column == answer_ || names(system_) || names(user_) || names(assistant_) ||
         (column == "history" && (answer_ || user_));
}

void ChatRows::drop_incomplete(Rows& rows, Notices& notices) const {
  if (turns_) drop_missing(*turns_, table_, rows, notices);
  if (answer_) drop_missing(*answer_, table_, rows, notices);
  if (config_.classifies()) drop_blank(config_.output_feature.value().column, table_, rows, notices);
  if (assistant_ && assistant_->columns().size() == 1) drop_missing(assistant_->columns()[0], table_, rows, notices);
  for (const auto* turn : {&system_, &user_, &assistant_}) {
    for (const std::string& column : *turn ? (*turn)->columns() : std::vector<std::string>()) {
      const Rows gaps = rows_without(table_, table_.index_of(column), rows);
      if (gaps.empty()) continue;
      notices.note("'{}' is missing in {}, so the template has nothing there.", column, table_.describe(gaps));
    }
  }
}

OrderedJson ChatRows::cell(int64_t row, std::string_view column) const {
  return to_json(table_.at(row, table_.index_of(column)));
}

std::string ChatRows::render(const PromptTemplate& turn, int64_t row) const {
  std::vector<std::string_view> cells;
  for (const std::string& column : turn.columns()) cells.push_back(table_.at(row, table_.index_of(column)).text);
  return turn.render(cells);
}

bool ChatRows::lacks_input(int64_t row) const {
  return user_ && !user_->columns().empty() && std::ranges::all_of(user_->columns(), [&](const std::string& column) {
           return trim(table_.at(row, table_.index_of(column)).text).empty();
         });
}

std::string ChatRows::label(int64_t row) const {
  if (!config_.classifies()) return {};
  const FeatureConfig& output = config_.output_feature.value();
  return label_in(table_.at(row, table_.index_of(output.column)), output);
}

// A template's text is put in a turn, so that it stays text even if it looks like a conversation.
ChatCells ChatRows::prompt_cells(int64_t row) const {
  ChatCells cells{turns_ ? cell(row, *turns_) : OrderedJson(), cell(row, "tools"), cell(row, "system"),
                  cell(row, "chat_template_kwargs")};
  if (cells.tools.is_null()) cells.tools = cell(row, "functions");  // OpenAI's older name
  if (user_) cells.turns = {{"role", "user"}, {"content", render(*user_, row)}};
  if (system_) cells.system = render(*system_, row);
  cells.is_prompt = answer_ || user_;
  if (cells.is_prompt) cells.history = cell(row, "history");
  return cells;
}

Conversation ChatRows::with_answer(int64_t row, const OrderedJson& answer) const {
  ChatCells cells = prompt_cells(row);
  if (user_ || !config_.trainer.compares_answers() || (turns_ && !is_whole_conversation(answer))) {
    cells.is_prompt = cells.is_prompt || !answer.is_null();
    cells.completion = answer;
    return read_conversation(cells);
  }
  const OrderedJson prompt = std::exchange(cells.turns, answer);
  cells.is_prompt = false;
  Conversation whole = read_conversation(cells);
  const auto repeats = [&](const OrderedJson& turn) { return turn["content"] == prompt; };
  if (prompt.is_string() && !holds_turns(prompt.get_ref<const std::string&>()) &&
      std::none_of(whole.messages.begin(), whole.messages.end(), repeats)) {
    whole.remarks.push_back({"The prompt's column is not used beside an answer that is a whole conversation",
                             "Give only the assistant's turn as the answer.", false});
  }
  return whole;
}

std::vector<Conversation> ChatRows::answered(int64_t row) const {
  const auto said = [](std::string_view text) { return OrderedJson{{"role", "assistant"}, {"content", text}}; };
  const auto answer_in = [&](const Cell& own) { return user_ ? said(own.text) : to_json(own); };
  OrderedJson answer;
  if (assistant_) {
    answer = said(render(*assistant_, row));
  } else if (const Cell own = answer_ ? table_.at(row, table_.index_of(*answer_)) : Cell(); !own.missing()) {
    answer = config_.classifies() ? said(label(row)) : answer_in(own);
  }
  std::vector<Conversation> conversations = {with_answer(row, answer)};
  if (!config_.trainer.compares_answers() && !config_.classifies()) return conversations;

  // Only the answer counts: the last turn, or all from where two conversations part.
  size_t first = conversations[0].messages.size() - 1;
  if (const Cell rejected = rejected_cell(config_.trainer, table_, row); !rejected.missing()) {
    conversations.push_back(with_answer(row, answer_in(rejected)));
    OrderedJson& one = conversations[0].messages;
    OrderedJson& other = conversations[1].messages;
    const auto alike = [&](size_t turn) {
      return std::ranges::all_of(std::array{"role", "content", "tool_calls"}, [&](const char* key) {
        return one[turn].value(key, OrderedJson()) == other[turn].value(key, OrderedJson());
      });
    };
    for (first = 0; first + 1 < std::min(one.size(), other.size()) && alike(first);) ++first;
  }
  for (Conversation& conversation : conversations) learn_only_from(first, conversation);
  return conversations;
}

OrderedJson ChatRows::answer_text(int64_t row) const {
  const OrderedJson last = answered(row).front().messages.back();
  return last["role"] == "assistant" && last["content"] != OrderedJson("") ? last["content"] : OrderedJson();
}

Conversation ChatRows::prompt(int64_t row) const {
  Conversation conversation =
      turns_ || user_ ? read_conversation(prompt_cells(row)) : with_answer(row, cell(row, answer_.value()));
  OrderedJson& messages = conversation.messages;
  if (messages.size() > 1 && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
  return conversation;
}

}  // namespace finetune
