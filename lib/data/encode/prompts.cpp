#include "data/encode/prompts.h"

#include <unordered_set>

#include "base/resources.h"
#include "base/unicode.h"
#include "data/encode/raw_rows.h"
#include "data/read/sources.h"

namespace finetune {
namespace {

TokenIds eos_ids_in(const fs::path& path) {
  const Json file = fs::exists(path) ? read_json(path) : Json();
  if (!file.contains("eos_token_id")) return {};
  return transformed(file["eos_token_id"], [&](const Json& id) {
    if (id.is_number_integer()) return id.get<int32_t>();
    throw InputError("{}: eos_token_id must be an id or a list of ids. Repair it.", path.string());
  });
}

// The last run of labels before `end`. With no labels, the prompt is all of the tokens up to `end`.
Question last_question(const Example& example, size_t end) {
  const auto [ids, labels] = example;
  const size_t size = end;
  while (end > 1 && labels[end - 1] == kNoLabel) --end;
  size_t start = end;
  while (start > 1 && labels[start - 1] != kNoLabel) --start;
  const std::span prompt = ids.first(start == end ? size : start);
  const std::span answer = ids.subspan(start, end - start);
  return {{prompt.begin(), prompt.end()}, {answer.begin(), answer.end()}};
}

std::string text_of(const OrderedJson& cell) { return unicode::repaired(json_as_text(cell)); }

// A column that has no cell is empty.
std::string filled(const PromptTemplate& turn, const OrderedJson& cells) {
  std::vector<std::string> texts;
  for (const std::string& name : turn.columns()) texts.push_back(cells.contains(name) ? text_of(cells[name]) : "");
  return turn.render(std::vector<std::string_view>(texts.begin(), texts.end()));
}

Table table_of(const OrderedJson& cells, const std::string& name, const Config& config) {
  std::vector<std::string> names;
  const std::vector<std::string> texts = transformed(cells, text_of);
  std::vector<Cell> row;
  for (const auto& [column, value] : cells.items()) {
    names.push_back(column);
    const Cell::Kind kind = value.is_string() ? Cell::Kind::Text : Cell::Kind::Json;
    row.push_back(value.is_null() ? Cell() : Cell{kind, texts[row.size()]});
  }
  if (row.empty()) throw InputError("{}: the row has no columns. Give the columns of the prompt.", name);
  Table table(encoder_columns(config));
  table.begin_file(name, "line");
  table.add_row(table.declare(names, 1), row, 1);
  return table;
}

TokenIds take_ids(Encoded& row, Pictures* held) {
  if (held != nullptr) extend(*held, row.pictures);
  return std::move(row.input_ids);
}

// How many pictures a turn has, and its text without them. The run's template decides where pictures stand.
std::pair<size_t, std::string> take_pictures(const OrderedJson& turn) {
  std::string text = turn["content"];
  const size_t count = count_marks(text, kPicturePart);
  for (const std::string_view mark : {kPicturePart, kPartEnd}) replace_all(text, mark, "");
  return {count, text};
}

// As in training: at the <image> marks of the filled template, or else before its text.
std::string with_pictures(std::string text, size_t count) {
  if (count == 0 || count_marks(text, kImageMark) != count)
    return join(std::vector(count, std::string(kPicturePart)), "") + text;
  replace_all(text, kImageMark, kPicturePart);
  return text;
}

// The first of the run's columns of pictures gets them all.
void add_picture_cells(const std::vector<OrderedJson>& pictures, const PromptConfig& prompt, OrderedJson& row) {
  if (!prompt.names_images()) {
    if (pictures.empty()) return;
    throw InputError("this model's prompt has no place for a picture. Pass --set prompt.image_columns=image.");
  }
  for (const std::string& column : *prompt.image_columns) row[column] = OrderedJson::array();
  row[prompt.image_columns->front()] = pictures;
}

}  // namespace

Question question_of(const Example& example) { return last_question(example, example.input_ids.size()); }

std::vector<Question> questions_of(const Example& example) {
  std::vector<Question> questions = {question_of(example)};
  while (!questions.back().answer.empty()) questions.push_back(last_question(example, questions.back().prompt.size()));
  if (questions.size() > 1) questions.pop_back();
  std::ranges::reverse(questions);
  return questions;
}

std::set<int32_t> special_labels(const Examples& examples, const Tokenizer& tokenizer) {
  std::unordered_set<int32_t> labels;
  for (int64_t row = 0; row < examples.size(); ++row) {
    for (const int32_t label : examples[row].labels.subspan(1)) labels.insert(label);
  }
  std::set<int32_t> special(labels.begin(), labels.end());
  std::erase_if(special, [&](int32_t id) { return !tokenizer.is_special(id); });
  return special;
}

void Prompter::cut_long_prompts() { longest_prompt_ = longest_prompt_to_answer(recipe_); }

std::vector<TokenIds> Prompter::read_files() const {
  const Config& config = recipe_.config();
  Notices notices;
  if (config.datasets.empty())
    return encode(read_sources(find_sources(config), encoder_columns(config), notices).table);
  std::vector<TokenIds> prompts;
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    const Config own = config.for_dataset(index);
    Prompter prompter(own, recipe_.model());
    prompter.longest_prompt_ = longest_prompt_;
    std::ranges::move(prompter.read_files(), std::back_inserter(prompts));
  }
  return prompts;
}

std::vector<std::string> Prompter::needed_columns() const {
  const Config& config = recipe_.config();
  return config.prompt.is_templated() ? prompt_template(config).needed_columns()
                                      : std::vector{encoder_columns(config).front().name};
}

std::string Prompter::text_column() const {
  const std::vector<std::string> names = needed_columns();
  const Config& config = recipe_.config();
  if (names.empty()) return {};
  if (!config.prompt.needs_features()) return names.front();
  const std::string& input = config.input_feature.value().column;
  return std::ranges::count(names, input) > 0 ? input : names.front();
}

OrderedJson Prompter::cells_with(std::string_view text, const OrderedJson& variables) const {
  const std::string own = text_column();
  OrderedJson cells = {{own, text}};
  const Config& config = recipe_.config();
  if (!config.prompt.is_templated()) return cells;
  const std::vector<std::string> needed = needed_columns();
  OrderedJson missing;
  for (const std::string& name : prompt_columns(config)) {
    if (name == own) continue;
    if (!variables.contains(name) && std::ranges::count(needed, name) > 0) missing[name] = "TEXT";
    cells[name] = variables.contains(name) ? variables[name] : OrderedJson("");
  }
  if (missing.empty()) return cells;
  throw InputError(
      "this model's prompt is made of several columns, and the user's turn fills only {}. Give the others, which may "
      "be empty, as `chat_template_kwargs`: {}. Or use /predict.",
      excerpt(own), dump_json(missing));
}

TokenIds Prompter::from_cells(const OrderedJson& cells, const std::string& name, Pictures* held) const {
  return encode(table_of(cells, name, recipe_.config()), held).front();
}

TokenIds Prompter::with_answer(const OrderedJson& cells, const std::string& name, Pictures* held) const {
  Table table = table_of(cells, name, recipe_.config());
  Notices notices{/*quiet=*/true};
  Rows rows = {0};
  const RowEncoder encoder = choose_encoder(recipe_, table, rows, notices);
  if (rows.empty()) throw InputError("{}: the row has no answer to score. Add one.", name);
  Encoded row = encode_row(encoder, table, 0, recipe_.model());
  return take_ids(row, held);
}

TokenIds Prompter::from_conversation(ChatCells cells, Pictures* held) const {
  if (!cells.images) cells.images.emplace();
  const std::optional<ChatConfig>& chat = recipe_.config().prompt.chat;
  if (chat && chat->system && cells.system.is_null())
    cells.system = filled({chat->system, std::nullopt, ""}, cells.variables);
  Conversation conversation = read_conversation(cells);
  OrderedJson& messages = conversation.messages;
  if (!chat) {
    if (messages.size() == 1 && messages[0]["role"] == "user" && conversation.tools.is_null()) {
      OrderedJson row = cells_with(take_pictures(messages[0]).second, conversation.variables);
      add_picture_cells(conversation.pictures, recipe_.config().prompt, row);
      return from_cells(row, "the prompt", held);
    }
    throw InputError(
        "this model was not trained on conversations. Give it one user's turn, with no system prompt or tools.");
  }
  if (chat->user) {
    const PromptTemplate user = prompt_template(recipe_.config());
    const std::string own = text_column();
    OrderedJson row = cells_with("", conversation.variables);
    for (OrderedJson& turn : messages) {
      if (turn["role"] != "user") continue;
      const auto [pictures, text] =
          conversation.pictures.empty() ? std::pair{size_t{0}, text_of(turn["content"])} : take_pictures(turn);
      row[own] = text;
      turn["content"] = with_pictures(own.empty() && !text.empty() ? text : filled(user, row), pictures);
    }
  }
  Encoded prompt = encode_chat_prompt(recipe_, conversation, longest_prompt_);
  if (prompt.input_ids.empty()) throw InputError("the prompt has no tokens. Give it some text.");
  if (prompt.prompt_cut) log::warning("Truncated a prompt inside its longest text, to leave the answer room.");
  return take_ids(prompt, held);
}

std::vector<TokenIds> Prompter::encode(Table table, Pictures* held) const {
  Notices notices;
  const RowEncoder encoder = choose_prompt_encoder(recipe_, table, longest_prompt_, notices);
  std::vector<Encoded> rows(table.size());
  parallel_for(rows.size(),
               [&](size_t row) { rows[row] = encode_row(encoder, table, static_cast<int64_t>(row), recipe_.model()); });

  std::vector<TokenIds> prompts;
  Rows cut;
  Rows blank;
  for (int64_t row = 0; row < table.size(); ++row) {
    TokenIds& ids = prompts.emplace_back(take_ids(rows[row], held));
    if (ids.empty()) throw InputError("{}: the prompt has no tokens. Give it some text.", table.where(row));
    if (rows[row].prompt_cut) cut.push_back(row);
    if (rows[row].dropped == kNoInput) blank.push_back(row);
  }
  if (!cut.empty()) {
    notices.warn(
        "Truncated the prompt of {}, inside its longest text, to fit the context or the input's max_sequence_length.",
        table.describe(cut));
  }
  if (!blank.empty())
    notices.warn("There is no input in {}, so the answer follows from nothing.", table.describe(blank));
  return prompts;
}

void leave_room_to_answer(std::span<TokenIds> prompts, int64_t context) {
  std::vector<size_t> cut;
  for (size_t row = 0; row < prompts.size(); ++row) {
    TokenIds& ids = prompts[row];
    if (std::ssize(ids) < context) continue;
    if (has_pictures(ids)) {
      throw InputError(
          "row {}: the prompt has {} tokens with its pictures, which are never cut, and the context has {}. Give fewer "
          "pictures, or make them smaller with preprocessing.image_processor_kwargs.",
          row, ids.size(), context);
    }
    ids.erase(ids.begin(), ids.end() - std::max<int64_t>(context / 2, 1));
    cut.push_back(row);
  }
  if (cut.empty()) return;
  log::warning(
      "Truncated the prompt of {} of the rows (the first is row {}), to leave room in the context: its start is cut.",
      cut.size(), cut[0]);
}

TokenIds Prompter::stop_ids() const {
  TokenIds ids;
  const auto add = [&](std::optional<int32_t> id) {
    if (id && std::ranges::count(ids, *id) == 0) ids.push_back(*id);
  };
  if (recipe_.config().prompt.chat) {
    add(recipe_.chat_template().end_of_turn_id(tokenizer()));
    add(recipe_.chat_template().end_of_call_id(tokenizer()));
  }
  add(tokenizer().eos_id());
  for (const char* file : {"generation_config.json", "config.json"})
    std::ranges::for_each(eos_ids_in(recipe_.model().folder / file), add);
  return ids;
}

std::set<int32_t> Prompter::answer_tokens() const {
  std::set<int32_t> ids = shown_;
  for (const TokenIds& markers : {stop_ids(), tokenizer().encode("", Tokenizer::Specials::Add)}) {
    for (const int32_t id : markers) ids.erase(id);
  }
  return ids;
}

std::unique_ptr<AnswerReader> Prompter::answer_reader() const {
  return recipe_.config().prompt.chat ? recipe_.chat_template().answer_reader(tokenizer())
                                      : std::make_unique<AnswerReader>();
}

CallFormat Prompter::call_format() const {
  return recipe_.config().prompt.chat ? recipe_.chat_template().call_format() : CallFormat::Tagged;
}

std::string Prompter::decode_answer(std::span<const int32_t> ids, bool whole) const {
  const std::unique_ptr<AnswerReader> reader = answer_reader();
  TokenIds usual;
  for (const int32_t id : ids) std::ranges::copy(reader->add(id), std::back_inserter(usual));
  if (whole) std::ranges::copy(reader->finish(), std::back_inserter(usual));
  return decode(usual);
}

std::string Prompter::decode(std::span<const int32_t> ids) const {
  TokenIds kept(ids.begin(), ids.end());
  std::erase_if(
      kept, [&](int32_t id) { return is_picture_token(id) || (tokenizer().is_special(id) && !shown_.contains(id)); });
  return unicode::repaired(tokenizer().decode(kept, /*skip_special=*/false));
}

}  // namespace finetune
