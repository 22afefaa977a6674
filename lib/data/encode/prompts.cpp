#include "data/encode/prompts.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "base/parallel.h"
#include "base/unicode.h"
#include "data/encode/encoder.h"
#include "data/read/sources.h"
#include "data/split/order.h"
#include "text/chat.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

void add_eos_ids(const fs::path& path, TokenIds& ids) {
  if (!fs::exists(path)) return;
  const Json file = read_json(path);
  if (!file.contains("eos_token_id")) return;
  for (const Json& id : file["eos_token_id"]) {
    if (!id.is_number_integer())
      throw InputError("{}: eos_token_id must be an id or a list of ids. Repair it.", path.string());
    ids.push_back(id.get<int32_t>());
  }
}

// The last stretch of labels before `end`. With none, the prompt is all of the tokens up to there.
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

bool is_in_prompt(const std::string& column, const ChatConfig& chat) {
  return std::ranges::any_of(std::array{chat.user, chat.system}, [&](const std::optional<std::string>& text) {
    return text && std::ranges::count(PromptTemplate(text, std::nullopt, "").columns(), column) > 0;
  });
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

std::vector<TokenIds> Prompter::read_files() const {
  const Config& config = recipe_.config();
  if (!config.datasets.empty()) {
    std::vector<TokenIds> prompts;
    for (size_t index = 0; index < config.datasets.size(); ++index) {
      std::ranges::move(Prompter(config.for_dataset(index), recipe_.model()).read_files(), std::back_inserter(prompts));
    }
    return prompts;
  }
  Table table(encoder_columns(config));
  Notices notices;
  for (const Source& source : find_sources(config)) read_source(source, table, notices);
  return encode(table);
}

TokenIds Prompter::from_text(std::string_view text) const {
  const Config& config = recipe_.config();
  Table table(encoder_columns(config));
  std::vector<std::string> names = {table.columns().front().name};
  std::string content = unicode::repaired(text);
  size_t filled = 0;
  if (config.prompt.chat && config.prompt.chat->user) {
    for (const Table::Column& column : std::span(table.columns()).subspan(1)) names.push_back(column.name);
    std::erase_if(names, [&](const std::string& name) { return !is_in_prompt(name, *config.prompt.chat); });
  } else if (config.prompt.chat) {
    content = dump_json(OrderedJson::array({{{"role", "user"}, {"content", content}}}));
  } else if (!config.prompt.document_column) {
    names = prompt_columns(config);
    filled = (std::ranges::find(names, config.input_feature->column) - names.begin()) % names.size();
  }
  std::vector<Cell> cells(names.size(), {Cell::Kind::Text});
  cells[filled].text = content;
  table.begin_file("the prompt", "line");
  table.add_row(table.declare(names, 1), cells, 1);
  return encode(table).front();
}

std::vector<TokenIds> Prompter::encode(Table& table) const {
  Notices notices;
  const RowEncoder encoder = choose_prompt_encoder(recipe_, table, notices);
  std::vector<Encoded> rows(table.size());
  parallel_for(rows.size(),
               [&](size_t row) { rows[row] = encode_row(encoder, table, static_cast<int64_t>(row), recipe_.model()); });

  std::vector<TokenIds> prompts;
  Rows cut;
  for (int64_t row = 0; row < table.size(); ++row) {
    TokenIds& ids = prompts.emplace_back(std::move(rows[row].input_ids));
    if (ids.empty()) throw InputError("{}: the prompt has no tokens. Give it some text.", table.where(row));
    const bool fills_context = std::ssize(ids) >= context();
    if (fills_context) ids.erase(ids.begin(), ids.end() - std::max<int64_t>(context() / 2, 1));
    if (fills_context || rows[row].prompt_cut) cut.push_back(row);
  }
  if (!cut.empty()) {
    notices.warn("Truncated the prompt of {}, to the input's max_sequence_length or to leave room in the context.",
                 table.describe(cut));
  }
  return prompts;
}

TokenIds Prompter::stop_ids() const {
  TokenIds ids;
  const auto learned =
      recipe_.config().prompt.chat ? recipe_.chat_template().end_of_turn_id(tokenizer()) : std::nullopt;
  for (const auto& id : {learned, tokenizer().eos_id()}) {
    if (id) ids.push_back(*id);
  }
  for (const char* file : {"generation_config.json", "config.json"}) add_eos_ids(recipe_.model().folder / file, ids);
  TokenIds distinct;
  for (const int32_t id : ids) {
    if (std::ranges::count(distinct, id) == 0) distinct.push_back(id);
  }
  return distinct;
}

std::string Prompter::decode(std::span<const int32_t> ids) const {
  TokenIds kept(ids.begin(), ids.end());
  std::erase_if(kept, [&](int32_t id) { return tokenizer().is_special(id) && !shown_.contains(id); });
  return unicode::repaired(tokenizer().decode(kept, /*skip_special=*/false));
}

}  // namespace finetune
