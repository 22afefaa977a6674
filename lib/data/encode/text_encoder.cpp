#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/classes.h"
#include "data/encode/encoder.h"
#include "data/encode/markers.h"
#include "data/encode/missing.h"
#include "data/encode/preferences.h"
#include "data/encode/truncation.h"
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
        config_(recipe.config()),
        input_(present(recipe.config().input_feature)),
        output_(present(recipe.config().output_feature)),
        template_(prompt_template(recipe.config())),
        max_length_(recipe.max_length()),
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
    for (const std::string& label : labels)
      longest_label_ = std::max(longest_label_, target_of(label).input_ids.size());
  }

  // With room in `max_length` for a target of that many tokens.
  Encoded prompt_of(int64_t row, size_t target, size_t max_length) const {
    std::vector<std::string_view> cells;
    cells.reserve(prompt_columns_.size());
    for (const size_t column : prompt_columns_) cells.push_back(table_.at(row, column).text);
    std::vector<Span> places;
    const std::string text = template_.render(cells, &places);
    Encoded prompt = encode_prompt(text, std::move(places), target, max_length);
    const bool blank = std::ranges::all_of(cells, [](std::string_view cell) { return trim(cell).empty(); });
    if (blank && input_.missing_value_strategy == MissingValues::DropRow) prompt.dropped = kNoInput;
    return prompt;
  }

  Encoded operator()(int64_t row) const {
    const Cell target = table_.at(row, target_column_);
    if (output_.category) {
      const std::string label = label_in(target, output_);
      Encoded result = join_answers(prompt_of(row, longest_label_, max_length_), {target_of(label)}, max_length_);
      result.text = label;
      return result;
    }
    const Cell rejected = rejected_cell(config_.trainer, table_, row);
    refuse_turns_as_text(config_, target.text, output_.column);
    refuse_turns_as_text(config_, rejected.text, config_.trainer.preference.rejected_column);
    const size_t start = implicit_ ? common_start(target.text, rejected.text) : 0;
    std::vector<Encoded> answers = {target_of(target.text.substr(start))};
    if (!rejected.missing()) answers.push_back(target_of(rejected.text.substr(start)));
    const size_t longest = longest_of(answers);
    const Encoded prompt = implicit_ ? encode_prompt(target.text.substr(0, start), {{0, start}}, longest, max_length_)
                                     : prompt_of(row, longest, max_length_);
    return join_answers(prompt, std::move(answers), max_length_);
  }

 private:
  Ids encode(std::string_view text, const FeatureConfig& feature) const {
    return tokenizer_.encode(feature.lowercase ? lower_case(text) : text, Specials::Omit);
  }

  // `places` are the cells' bytes in the text.
  Encoded encode_prompt(std::string_view text, std::vector<Span> places, size_t target, size_t max_length) const {
    const Ids ids = encode(text, input_);
    Encoded prompt = markers_.opened(ids);
    const size_t size = prompt.input_ids.size();
    if (size <= cap_of(input_) && size + target <= max_length) return prompt;

    const auto cased = [&](std::string_view part) { return input_.lowercase ? lower_case(part) : std::string(part); };
    for (Span& place : places)
      place = {cased(text.substr(0, place.begin)).size(), cased(text.substr(0, place.end)).size()};
    CellTokens cells = find_cell_tokens(tokenizer_, cased(text), places);
    // BOS has been added, or taken away where it was doubled, so tokens have kept their distance from the end.
    const size_t after_bos = size - (markers_.has_opening() ? 1 : 0);
    const auto moved = [&](size_t token) { return size - std::min(ids.size() - token, after_bos); };
    for (Span& cell : cells) cell = {moved(cell.begin), moved(cell.end)};
    cells = cut_cells(prompt, cells, size - std::min(size, cap_of(input_)), Cut::End);  // as in Ludwig
    cut_cells(prompt, cells, excess_tokens(prompt.input_ids.size(), cells, target, max_length));
    return prompt;
  }

  Encoded target_of(std::string_view text) const {
    Encoded target{encode(text, output_)};
    markers_.remove_final_eos(target);
    Ids& ids = target.input_ids;
    if (text.empty() && output_.missing_value_strategy == MissingValues::DropRow) target.dropped = kEmptyAnswer;
    target.target_cut = ids.size() > cap_of(output_);
    ids.resize(std::min(ids.size(), cap_of(output_)));
    if (!target.target_cut) ids.push_back(markers_.eos());
    return target;
  }

  const Table& table_;
  const Tokenizer& tokenizer_;
  Markers markers_;
  const Config& config_;
  const FeatureConfig& input_;
  const FeatureConfig& output_;
  PromptTemplate template_;
  size_t max_length_;
  size_t longest_label_ = 0;
  size_t target_column_;
  std::vector<size_t> prompt_columns_;
  bool implicit_;
};

void note_empty_fields(const PromptTemplate& prompt, const FeatureConfig& input, const Table& table, const Rows& rows,
                       Notices& notices) {
  const bool has_strategy = input.missing_value_strategy != MissingValues::DropRow;
  for (const std::string& column : prompt.needed_columns()) {
    const Rows gaps = rows_without(table, table.index_of(column), rows);
    if (gaps.empty()) continue;
    notices.note("'{}' is missing in {}, so the template has nothing there.{}", column, table.describe(gaps),
                 has_strategy ? " missing_value_strategy does not apply to a template's fields." : "");
  }
}

// Checks the columns that the prompt reads, and deals with their missing values.
TextEncoder prepare_prompts(const Recipe& recipe, Table& table, Rows& rows, bool answered, Notices& notices) {
  const Config& config = recipe.config();
  const FeatureConfig& input = present(config.input_feature);
  const bool templated = config.prompt.text || config.prompt.task;
  const PromptTemplate prompt = prompt_template(config);
  const bool implicit = answered && config.trainer.compares_answers() && !config.trainer.objective().verdicts() &&
                        !templated && input.column == "prompt" && !table.in_any_file(input.column);
  for (const std::string& column : implicit ? std::vector<std::string>() : prompt.columns())
    table.require(column, templated ? "the prompt" : "the input feature");
  if (answered) table.require(present(config.output_feature).column, "the output feature");

  TextEncoder encoder(recipe, table, implicit);
  if (implicit) {
    notices.note("There is no column 'prompt', so a pair's prompt is what its two answers start with.");
  } else if (templated) {
    encoder.check_room_for_cells();
    note_empty_fields(prompt, input, table, rows, notices);
  } else if (answered || input.missing_value_strategy != MissingValues::DropRow) {
    handle_missing(input, table, rows, notices);
  }
  return encoder;
}

}  // namespace

PromptTemplate prompt_template(const Config& config) {
  const PromptConfig& prompt = config.prompt;
  if (prompt.chat) return {prompt.chat->user, std::nullopt, "", prompt.no_input_template};
  return {prompt.text, prompt.task, present(config.input_feature).column, prompt.no_input_template};
}

std::vector<std::string> prompt_columns(const Config& config) { return prompt_template(config).columns(); }

std::vector<Table::Column> text_columns(const Config& config) {
  const PromptTemplate prompt = prompt_template(config);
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
  refuse_unread_columns(
      recipe, table,
      [](const std::string& name) { return name == "system" || name == "system_prompt" || name == "history"; },
      "Name it in prompt.template, or set prompt.chat.column and prompt.chat.completion_column.");
  return encoder;
}

RowEncoder text_prompt_encoder(const Recipe& recipe, Table& table, size_t longest, Notices& notices) {
  Rows rows = ascending(table.size());
  return [encoder = prepare_prompts(recipe, table, rows, /*answered=*/false, notices), longest](int64_t row) {
    return encoder.prompt_of(row, /*target=*/0, longest);
  };
}

}  // namespace finetune
