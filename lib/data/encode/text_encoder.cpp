#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/classes.h"
#include "data/encode/encoder.h"
#include "data/encode/markers.h"
#include "data/encode/missing.h"
#include "data/encode/preferences.h"
#include "data/read/encoding.h"
#include "data/split/order.h"
#include "text/prompt_template.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

using Ids = std::vector<int32_t>;
using Specials = Tokenizer::Specials;

const FeatureConfig& present(const std::optional<FeatureConfig>& feature) {
  if (!feature) throw std::logic_error("a config without prompt.chat has both features");
  return *feature;
}

PromptTemplate template_of(const Config& config) {
  return {config.prompt.text, config.prompt.task, present(config.input_feature).column};
}

bool cut(Ids& ids, size_t length) {
  const bool too_long = ids.size() > length;
  if (too_long) ids.resize(length);
  return too_long;
}

size_t cap_of(const FeatureConfig& feature) { return feature.max_sequence_length.value_or(INT64_MAX); }

// Where two whole texts part: before the space that starts the first word in which they differ.
size_t common_start(std::string_view a, std::string_view b) {
  const size_t same = std::ranges::mismatch(a, b).in1 - a.begin();
  const size_t space = a.substr(0, same).find_last_of(" \n");
  if (space == std::string_view::npos) return utf8_prefix(a, same).size();
  return a[space] == ' ' ? space : space + 1;
}

class TextEncoder {
 public:
  // With `implicit`, a row has no prompt of its own: that is what its two answers start with.
  TextEncoder(const Recipe& recipe, const Table& table, bool implicit)
      : table_(table),
        tokenizer_(recipe.tokenizer()),
        markers_(recipe),
        trainer_(recipe.config().trainer),
        input_(present(recipe.config().input_feature)),
        output_(present(recipe.config().output_feature)),
        template_(template_of(recipe.config())),
        max_length_(recipe.max_length()),
        prompt_cap_(cap_of(input_)),
        target_column_(table.index_of(output_.column)),
        implicit_(implicit) {
    for (const std::string& column : template_.columns()) prompt_columns_.push_back(table.index_of(column));
  }

  void check_room_for_cells() const {
    const std::vector<std::string_view> no_cells(prompt_columns_.size());
    const size_t fixed = markers_.opened(encode(template_.render(no_cells), input_)).input_ids.size();
    if (fixed <= std::min(cap_of(input_), max_length_)) return;
    throw ConfigError("prompt.template has {} tokens of its own, but {} allows {}. Raise that or shorten the template.",
                      fixed,
                      fixed > max_length_ ? "preprocessing.global_max_sequence_length, or the model's context,"
                                          : "the input feature's max_sequence_length",
                      fixed > max_length_ ? max_length_ : cap_of(input_));
  }

  // Every prompt leaves room for the longest label, so that where it is cut says nothing of its own.
  void leave_room_for_labels(const Rows& rows) {
    std::set<std::string> labels;
    for (const int64_t row : rows) labels.insert(label_in(table_.at(row, target_column_), output_));
    size_t longest = 0;
    for (const std::string& label : labels) longest = std::max(longest, target_of(label).input_ids.size());
    prompt_cap_ = std::min(prompt_cap_, max_length_ - std::min(longest, max_length_ / 2));
  }

  Encoded prompt_of(int64_t row) const {
    std::vector<std::string_view> cells;
    cells.reserve(prompt_columns_.size());
    for (const size_t column : prompt_columns_) cells.push_back(table_.at(row, column).text);
    return encode_prompt(template_.render(cells));
  }

  Encoded operator()(int64_t row) const {
    const Cell target = table_.at(row, target_column_);
    if (output_.category) {
      const std::string label = label_in(target, output_);
      Encoded result = join_answers(prompt_of(row), {target_of(label)}, max_length_);
      result.text = label;
      return result;
    }
    const Cell rejected = rejected_cell(trainer_, table_, row);
    const size_t start = implicit_ ? common_start(target.text, rejected.text) : 0;
    std::vector<Encoded> answers = {target_of(target.text.substr(start))};
    if (!rejected.missing()) answers.push_back(target_of(rejected.text.substr(start)));
    return join_answers(implicit_ ? encode_prompt(target.text.substr(0, start)) : prompt_of(row), std::move(answers),
                        max_length_);
  }

 private:
  Ids encode(std::string_view text, const FeatureConfig& feature) const {
    return tokenizer_.encode(feature.lowercase ? lower_case(text) : text, Specials::Omit);
  }

  Encoded encode_prompt(std::string_view text) const {
    Encoded result = markers_.opened(encode(text, input_));
    result.prompt_cut = cut(result.input_ids, prompt_cap_);
    return result;
  }

  Encoded target_of(std::string_view text) const {
    Encoded target{encode(text, output_)};
    markers_.remove_final_eos(target);
    target.target_empty = target.input_ids.empty();
    target.target_cut = cut(target.input_ids, cap_of(output_));
    if (!target.target_cut) target.input_ids.push_back(markers_.eos());
    return target;
  }

  const Table& table_;
  const Tokenizer& tokenizer_;
  Markers markers_;
  const TrainerConfig& trainer_;
  const FeatureConfig& input_;
  const FeatureConfig& output_;
  PromptTemplate template_;
  size_t max_length_;
  size_t prompt_cap_;
  size_t target_column_;
  std::vector<size_t> prompt_columns_;
  bool implicit_;
};

void note_empty_fields(const PromptTemplate& prompt, const FeatureConfig& input, const Table& table, const Rows& rows,
                       Notices& notices) {
  const bool has_strategy = input.missing_value_strategy != MissingValues::FillWithConst;
  for (const std::string& column : prompt.columns()) {
    const Rows gaps = rows_without(table, table.index_of(column), rows);
    if (gaps.empty()) continue;
    notices.note("'{}' is missing in {}, so the template has nothing there.{}", column, table.describe(gaps),
                 has_strategy ? " missing_value_strategy does not apply to a template's fields." : "");
  }
}

// Checks the columns that the prompt reads, and deals with their missing values.
TextEncoder prepare_prompts(const Recipe& recipe, Table& table, Rows& rows, bool answered, Notices& notices) {
  const Config& config = recipe.config();
  FeatureConfig input = present(config.input_feature);
  const bool templated = config.prompt.text || config.prompt.task;
  const PromptTemplate prompt = template_of(config);
  const bool implicit = answered && config.trainer.compares_answers() && config.trainer.type != TrainerType::Kto &&
                        !templated && input.column == "prompt" && !table.in_any_file(input.column);
  for (const std::string& column : implicit ? std::vector<std::string>() : prompt.columns())
    table.require(column, templated ? "the prompt" : "the input feature");
  if (answered) table.require(present(config.output_feature).column, "the output feature");
  if (!answered && input.missing_value_strategy == MissingValues::DropRow)
    input.missing_value_strategy = MissingValues::FillWithConst;

  TextEncoder encoder(recipe, table, implicit);
  if (implicit) {
    notices.note("There is no column 'prompt', so a pair's prompt is what its two answers start with.");
  } else if (templated) {
    encoder.check_room_for_cells();
    note_empty_fields(prompt, input, table, rows, notices);
  } else {
    handle_missing(input, table, rows, notices);
  }
  return encoder;
}

}  // namespace

std::vector<std::string> prompt_columns(const Config& config) { return template_of(config).columns(); }

std::vector<Table::Column> text_columns(const Config& config) {
  const PromptTemplate prompt = template_of(config);
  if (prompt.columns().empty()) {
    throw ConfigError("prompt.template uses no column, so every prompt would be the same. Add {{a_column}} to it.");
  }
  std::vector<Table::Column> columns;
  for (const std::string& name : prompt.columns()) columns.push_back({name});
  columns.push_back({present(config.output_feature).column});
  return columns;
}

RowEncoder text_encoder(const Recipe& recipe, Table& table, Rows& rows, Notices& notices) {
  TextEncoder encoder = prepare_prompts(recipe, table, rows, /*answered=*/true, notices);
  handle_missing(present(recipe.config().output_feature), table, rows, notices);
  if (recipe.config().classifies()) {
    drop_blank(present(recipe.config().output_feature).column, table, rows, notices);
    encoder.leave_room_for_labels(rows);
  }
  warn_of_unread_columns(
      table, [](const std::string& name) { return name == "system" || name == "system_prompt" || name == "history"; },
      "Name it in prompt.template, or set prompt.chat.column and prompt.chat.completion_column.", notices);
  return encoder;
}

RowEncoder text_prompt_encoder(const Recipe& recipe, Table& table, Notices& notices) {
  Rows rows = ascending(table.size());
  return [encoder = prepare_prompts(recipe, table, rows, /*answered=*/false, notices)](int64_t row) {
    return encoder.prompt_of(row);
  };
}

}  // namespace finetune
