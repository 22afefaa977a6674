#include "data/encode/chat_rows.h"

#include "data/encode/classes.h"
#include "data/encode/feedback.h"
#include "text/jinja/value.h"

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

// The columns of a template that may be absent.
std::vector<std::string> columns_of(const std::optional<PromptTemplate>& turn) {
  return turn ? turn->columns() : std::vector<std::string>();
}

// Whether the column has one of TRL's names, for which the other columns need no settings.
bool may_be_trl(const ChatConfig& chat) { return chat.column == "messages" || chat.column == "prompt"; }

// The column that the config names for the answer, if any.
std::optional<std::string> named_answer(const Config& config) {
  const ChatConfig& chat = config.prompt.chat.value();
  const bool by_feature = chat.user ? !chat.assistant : config.classifies() || !config.trainer.objective().supervised();
  if (chat.completion_column || !by_feature || !config.output_feature) return chat.completion_column;
  return config.output_feature->column;
}

// Whether an answer's cell repeats the prompt.
bool is_whole_conversation(const OrderedJson& answer) {
  if (!answer.is_array() && !(answer.is_string() && holds_turns(answer.get_ref<const std::string&>()))) return false;
  const OrderedJson role = read_conversation({answer}).messages[0]["role"];
  return role == "system" || role == "user";
}

OrderedJson assistant_turn(std::string_view text) { return {{"role", "assistant"}, {"content", text}}; }

bool is_by(const OrderedJson& turn, const char* role) { return turn["role"] == role; }

bool alike(const OrderedJson& one, const OrderedJson& other) {
  return std::ranges::all_of(std::array{"role", "content", "tool_calls"}, [&](const char* key) {
    return one.value(key, OrderedJson()) == other.value(key, OrderedJson());
  });
}

// The first turn in which the conversations differ, or the shorter conversation's last turn.
size_t first_difference(const Conversation& one, const Conversation& other) {
  size_t turn = 0;
  while (turn + 1 < std::min(one.messages.size(), other.messages.size()) &&
         alike(one.messages[turn], other.messages[turn]))
    ++turn;
  return turn;
}

// The turn after the user's last, or 0.
size_t after_last_question(const OrderedJson& turns) {
  size_t end = turns.size();
  while (end > 0 && !is_by(turns[end - 1], "user")) --end;
  return end;
}

void learn_only_from(size_t turn, Conversation& conversation) {
  for (size_t earlier = 0; earlier < turn; ++earlier) conversation.messages[earlier]["weight"] = 0;
  std::erase_if(conversation.pieces, [&](const auto& entry) { return entry.first < turn; });
}

}  // namespace

bool share_prompt(const Conversation& one, const Conversation& other) {
  const size_t turn = first_difference(one, other);
  if (one.pictures != other.pictures) return false;
  const auto is_given = [&](const Conversation& own) {
    return is_by(own.messages[turn], "user") || is_by(own.messages[turn], "system");
  };
  return !is_given(one) && !is_given(other);
}

std::vector<Table::Column> chat_columns(const Config& config) {
  const ChatConfig& chat = config.prompt.chat.value();
  std::vector<Table::Column> columns;
  for (const auto& text : {chat.user, chat.system, chat.assistant}) {
    for (const std::string& column : columns_of(turn_template(text))) columns.push_back({column});
  }
  if (!chat.user) columns.push_back({chat.column, true});
  if (const auto answer = named_answer(config)) columns.push_back({*answer});
  if (config.output_feature && (config.classifies() || config.trainer.samples_answers()))
    columns.push_back({config.output_feature->column});
  const bool compares = config.trainer.compares_answers();
  if (!chat.user && may_be_trl(chat) && (compares || !chat.completion_column))
    columns.insert(columns.end(), {{"prompt"}, {"completion"}});
  if (compares) columns.insert(columns.end(), {{"chosen"}, {"completion"}});
  columns.insert(columns.end(),
                 {{"tools", true}, {"functions", true}, {"system"}, {"history"}, {"chat_template_kwargs"}});
  return columns;
}

ChatRows::ChatRows(const RawRows& raw, bool answered)
    : config_(raw.config()),
      table_(raw.table),
      pictures_(raw),
      answer_(named_answer(config_)),
      system_(turn_template(config_.prompt.chat.value().system)),
      user_(config_.prompt.chat.value().user ? std::optional(prompt_template(config_)) : std::nullopt),
      assistant_(turn_template(config_.prompt.chat.value().assistant)) {
  const Config& config = config_;
  const Table& table = table_;
  const ChatConfig& chat = config.prompt.chat.value();
  for (const std::string& column : columns_of(system_)) table.require(column, "prompt.chat.system");
  for (const std::string& column : columns_of(user_)) table.require(column, "prompt.chat.user");
  for (const std::string& column : columns_of(answered ? assistant_ : std::nullopt))
    table.require(column, "prompt.chat.assistant");

  find_columns(answered);
  if (turns_) table.require(*turns_, "prompt.chat.column");
  if (answer_ && (answered || (!turns_ && !user_)))
    table.require(*answer_, chat.completion_column ? "prompt.chat.completion_column" : "the output feature");
  if (answered && config.classifies()) table.require(config.output_feature.value().column, "the output feature");
}

// Chooses the columns of the turns and of the answer: those that the config names, or else TRL's.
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
    return std::ranges::count(columns_of(turn), column) > 0;
  };
  return column == turns_ || column == answer_ || names(system_) || names(user_) || names(assistant_) ||
         (column == "history" && (answer_ || user_));
}

void ChatRows::drop_incomplete(const RawRows& raw) const {
  if (turns_) raw.drop_missing(*turns_);
  if (answer_) raw.drop_missing(*answer_);
  if (config_.classifies()) raw.drop_missing(config_.output_feature.value().column, /*blank_too=*/true);
  if (assistant_ && assistant_->columns().size() == 1) raw.drop_missing(assistant_->columns()[0]);
  for (const auto& turn : {system_, user_, assistant_}) {
    if (turn) raw.note_empty_fields(*turn);
  }
}

bool ChatRows::lacks_input(int64_t row) const {
  const std::vector<std::string_view> cells = table_.texts(row, columns_of(user_));
  return !cells.empty() && pictures_.sources(row).empty() &&
         std::ranges::all_of(cells, [](std::string_view cell) { return trim(cell).empty(); });
}

std::string ChatRows::label(int64_t row) const {
  if (!config_.classifies()) return {};
  const FeatureConfig& output = config_.output_feature.value();
  return label_in(table_.cell(row, output.column), output);
}

// A template's text is put in a turn, so that it stays text even if it looks like a conversation.
ChatCells ChatRows::prompt_cells(int64_t row) const {
  const auto cell = [&](std::string_view column) { return to_json(table_.cell(row, column)); };
  ChatCells cells{turns_ ? cell(*turns_) : OrderedJson(), cell("tools"), cell("system"), cell("chat_template_kwargs")};
  if (cells.tools.is_null()) cells.tools = cell("functions");  // OpenAI's older name
  if (user_) cells.turns = {{"role", "user"}, {"content", user_->render(table_.texts(row, user_->columns()))}};
  if (system_) cells.system = system_->render(table_.texts(row, system_->columns()));
  cells.images = pictures_.sources(row);
  cells.is_prompt = answer_ || user_;
  if (cells.is_prompt) cells.history = cell("history");
  return cells;
}

// If a template makes the prompt, the answer's cell is text unless it certainly holds turns.
OrderedJson ChatRows::answer_in(const Cell& own) const {
  if (!user_ && own.kind == Cell::Kind::Json) return to_json(own);
  OrderedJson turns = config_.preprocessing.allow_turns_as_text ? OrderedJson() : turns_in(own.text);
  if (!turns.is_null()) return turns;
  return user_ ? assistant_turn(own.text) : to_json(own);
}

Conversation ChatRows::with_answer(int64_t row, const OrderedJson& answer) const {
  ChatCells cells = prompt_cells(row);
  const bool may_repeat_prompt = user_ || config_.trainer.compares_answers();
  if (!may_repeat_prompt || answer.is_null() || ((turns_ || user_) && !is_whole_conversation(answer))) {
    cells.is_prompt = cells.is_prompt || !answer.is_null();
    cells.completion = answer;
    return read_conversation(cells);
  }
  const OrderedJson prompt = user_ ? cells.turns["content"] : cells.turns;
  cells.turns = answer;
  cells.is_prompt = false;
  Conversation whole = read_conversation(cells);
  if (user_) learn_only_from(after_last_question(whole.messages), whole);
  const auto repeats = [&](const OrderedJson& turn) { return turn["content"] == prompt; };
  if (prompt.is_string() && !holds_turns(prompt.get_ref<const std::string&>()) &&
      std::none_of(whole.messages.begin(), whole.messages.end(), repeats)) {
    whole.remarks.push_back({"The prompt's column is not used beside an answer that is a whole conversation",
                             "Give only the assistant's turn as the answer.", false});
  }
  return whole;
}

// `chosen` with another answer. A single turn replaces the last turn; several replace all that follow the user's last.
Conversation ChatRows::in_place_of_answer(int64_t row, const Conversation& chosen, const OrderedJson& answer) const {
  const OrderedJson& turns = chosen.messages;
  const size_t kept = answer.is_array() && answer.size() > 1
                          ? after_last_question(turns)
                          : turns.size() - (is_by(turns.back(), "assistant") ? 1 : 0);
  if (kept == 0) throw InputError("the conversation has no turn before its answer. Add the prompt.");
  ChatCells cells = prompt_cells(row);
  Conversation other =
      read_conversation({.turns = OrderedJson(turns.begin(), turns.begin() + static_cast<ptrdiff_t>(kept)),
                         .tools = cells.tools,
                         .variables = cells.variables,
                         .is_prompt = true,
                         .completion = answer});
  other.pictures.insert(other.pictures.begin(), chosen.pictures.begin(), chosen.pictures.end());
  return other;
}

std::vector<Conversation> ChatRows::answered(int64_t row) const {
  OrderedJson answer;
  if (assistant_) {
    const std::string text = assistant_->render(table_.texts(row, assistant_->columns()));
    answer = answer_in({Cell::Kind::Text, text});
  } else if (const Cell own = answer_ ? table_.cell(row, *answer_) : Cell(); !own.missing()) {
    answer = config_.classifies() ? assistant_turn(label(row)) : answer_in(own);
  }
  std::vector<Conversation> conversations = {with_answer(row, answer)};
  if (!config_.trainer.compares_answers() && !config_.classifies()) return conversations;

  // The prompt's column may end with the chosen answer too, as UltraFeedback's `messages` does.
  OrderedJson& turns = conversations[0].messages;
  const bool repeated = !answer.is_null() && turns.size() > 2 && alike(turns.back(), turns[turns.size() - 2]);
  if (repeated) turns.erase(turns.size() - 2);

  // Only the answer is learned: the last turn, or every turn from where a pair's conversations differ.
  size_t first = turns.size() - 1;
  if (const Cell cell = rejected_cell(config_.trainer, table_, row); !cell.missing()) {
    const OrderedJson rejected = answer_in(cell);
    // Where the chosen answer lies in a conversation, the prompt is that conversation's start.
    const bool within = answer.is_null() || repeated || is_whole_conversation(answer);
    conversations.push_back(within && !is_whole_conversation(rejected)
                                ? in_place_of_answer(row, conversations[0], rejected)
                                : with_answer(row, rejected));
    first = first_difference(conversations[0], conversations[1]);
  }
  for (Conversation& conversation : conversations) learn_only_from(first, conversation);
  return conversations;
}

OrderedJson ChatRows::answer_text(int64_t row) const {
  const OrderedJson last = answered(row).front().messages.back();
  return last["role"] == "assistant" && last["content"] != OrderedJson("") ? last["content"] : OrderedJson();
}

Conversation ChatRows::prompt(int64_t row) const {
  Conversation conversation = turns_ || user_ ? read_conversation(prompt_cells(row))
                                              : with_answer(row, to_json(table_.cell(row, answer_.value())));
  OrderedJson& messages = conversation.messages;
  if (messages.size() > 1 && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
  return conversation;
}

}  // namespace finetune
