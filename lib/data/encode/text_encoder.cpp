#include "data/encode/classes.h"
#include "data/encode/feedback.h"
#include "data/encode/picture_rows.h"
#include "data/encode/raw_rows.h"

// Rows of a prompt, which is made by prompt.template or is the input column, and a target.
namespace finetune {
namespace {

size_t cap_of(const FeatureConfig& feature) { return feature.max_sequence_length.value_or(INT64_MAX); }

// The length of two texts' common start, up to the space before the first word in which they differ.
size_t common_start(std::string_view a, std::string_view b) {
  const size_t same = std::ranges::mismatch(a, b).in1 - a.begin();
  const size_t space = a.substr(0, same).find_last_of(" \n");
  if (space == std::string_view::npos) return utf8_prefix(a, same).size();
  return a[space] == ' ' ? space : space + 1;
}

class TextEncoder {
 public:
  // With `implicit`, a row has no prompt column: its prompt is the common start of its two answers.
  TextEncoder(const RawRows& raw, bool implicit)
      : recipe_(raw.recipe), table_(raw.table), pictures_(raw), implicit_(implicit) {}

  void check_template_length() const {
    const std::vector<std::string_view> no_cells(template_.columns().size());
    const size_t fixed = markers_.opened(encode(template_.render(no_cells), input_)).input_ids.size();
    if (fixed <= std::min(cap_of(input_), max_length_)) return;
    throw ConfigError("prompt.template has {} tokens of its own, but {} allows {}. Raise that or shorten the template.",
                      fixed,
                      fixed > max_length_ ? "preprocessing.global_max_sequence_length, or the model's context,"
                                          : "the input feature's max_sequence_length",
                      fixed > max_length_ ? max_length_ : cap_of(input_));
  }

  // Every prompt leaves space for the longest label, so that a truncated prompt's length does not reveal its label.
  void reserve_longest_label(const Rows& rows) {
    std::set<std::string> labels;
    for (const int64_t row : rows) labels.insert(label_in(table_.cell(row, output_.column), output_));
    for (const std::string& label : labels)
      longest_label_ = std::max(longest_label_, target_of(label).input_ids.size());
  }

  // Truncated so that `target` more tokens fit within `max_length`.
  Encoded prompt_of(int64_t row, size_t target, size_t max_length) const {
    const std::vector<std::string_view> cells = table_.texts(row, template_.columns());
    std::vector<Span> places;
    const std::string text = template_.render(cells, &places);
    if (const OrderedJson sources = pictures_.sources(row); !sources.is_null())
      return with_pictures(text, std::move(places), {recipe_, {sources.begin(), sources.end()}, pictures_.folder(row)},
                           target, max_length);
    Encoded prompt = encode_prompt(text, std::move(places), target, max_length);
    const bool blank = std::ranges::all_of(cells, [](std::string_view cell) { return trim(cell).empty(); });
    if (blank && input_.missing_value_strategy == MissingValues::DropRow) prompt.dropped = kNoInput;
    return prompt;
  }

  Encoded operator()(int64_t row) const {
    const Cell target = table_.cell(row, output_.column);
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
  TokenIds encode(std::string_view text, const FeatureConfig& feature) const {
    return recipe_.tokenizer().encode(feature.lowercase ? lower_case(text) : text, Tokenizer::Specials::Omit);
  }

  // The pictures stand at the text's <image> marks, or else before the text. A cell that has a mark is never cut.
  Encoded with_pictures(std::string text, std::vector<Span> places, const RowPictures& pictures, size_t target,
                        size_t max_length) const {
    const PictureTexts shown = pictures.in_plain_text();
    const size_t marks = count_marks(text, kImageMark);
    if (marks != 0 && marks != shown.texts.size()) refuse_picture_count(shown.texts.size(), marks);
    std::erase_if(places, [&](const Span& place) { return count_marks(place.of(text), kImageMark) > 0; });
    for (size_t added = marks; added < shown.texts.size(); ++added) {
      text.insert(0, kImageMark);
      for (Span& place : places) place = {place.begin + kImageMark.size(), place.end + kImageMark.size()};
    }
    text = expand_pictures(text, shown, places);
    Encoded prompt = encode_prompt(text, places, target, max_length, pictures.tokens_in_plain_text());
    pictures.place(prompt);
    return prompt;
  }

  // `places` are the cells' bytes in the text. The input's max_sequence_length does not count the `picture_tokens`.
  Encoded encode_prompt(std::string_view text, std::vector<Span> places, size_t target, size_t max_length,
                        size_t picture_tokens = 0) const {
    const size_t cap = cap_of(input_) + picture_tokens;
    const TokenIds ids = encode(text, input_);
    Encoded prompt = markers_.opened(ids);
    const size_t size = prompt.input_ids.size();
    if (size <= cap && size + target <= max_length) return prompt;

    const auto cased = [&](std::string_view part) { return input_.lowercase ? lower_case(part) : std::string(part); };
    for (Span& place : places)
      place = {cased(text.substr(0, place.begin)).size(), cased(text.substr(0, place.end)).size()};
    CellTokens cells = find_cell_tokens(recipe_.tokenizer(), cased(text), places);
    // Adding BOS, or removing a doubled BOS, has shifted the tokens but kept their distance from the end.
    const size_t after_bos = size - (markers_.has_opening() ? 1 : 0);
    const auto moved = [&](size_t token) { return size - std::min(ids.size() - token, after_bos); };
    for (Span& cell : cells) cell = {moved(cell.begin), moved(cell.end)};
    cells = cut_cells(prompt, cells, size - std::min(size, cap), Cut::End);  // as in Ludwig
    cut_cells(prompt, cells, excess_tokens(prompt.input_ids.size(), cells, target, max_length));
    return prompt;
  }

  Encoded target_of(std::string_view text) const {
    Encoded target{markers_.without_eos(encode(text, output_))};
    TokenIds& ids = target.input_ids;
    if (text.empty() && output_.missing_value_strategy == MissingValues::DropRow) target.dropped = kEmptyAnswer;
    target.target_cut = ids.size() > cap_of(output_);
    ids.resize(std::min(ids.size(), cap_of(output_)));
    if (!target.target_cut) ids.push_back(markers_.eos());
    return target;
  }

  const Recipe& recipe_;
  const Table& table_;
  PictureCells pictures_;
  bool implicit_;
  const Config& config_ = recipe_.config();
  const FeatureConfig& input_ = config_.input_feature.value();
  const FeatureConfig& output_ = config_.output_feature.value();
  Markers markers_{recipe_};
  PromptTemplate template_ = prompt_template(config_);
  size_t max_length_ = recipe_.max_length();
  size_t longest_label_ = 0;
};

// Checks the columns that the prompt reads, and handles their missing cells.
TextEncoder prepare_prompts(const RawRows& raw) {
  const Config& config = raw.config();
  const Table& table = raw.table;
  const FeatureConfig& input = config.input_feature.value();
  const bool templated = config.prompt.text || config.prompt.task;
  const bool fills = input.missing_value_strategy != MissingValues::DropRow;
  const PromptTemplate prompt = prompt_template(config);
  const bool implicit = raw.answered() && config.trainer.objective().pairs() && !templated &&
                        input.column == "prompt" && !config.prompt.names_images() && !table.in_any_file(input.column);
  for (const std::string& column : implicit ? std::vector<std::string>() : prompt.columns())
    table.require(column, templated ? "the prompt" : "the input feature");
  if (raw.answered()) table.require(config.output_feature.value().column, "the output feature");

  TextEncoder encoder(raw, implicit);
  if (implicit) {
    raw.notices.note("There is no column 'prompt', so a pair's prompt is what its two answers start with.");
  } else if (templated) {
    encoder.check_template_length();
    raw.note_empty_fields(prompt, fills ? " missing_value_strategy does not apply to a template's fields." : "");
  } else if (raw.answered() || fills) {
    raw.handle_missing(input);
  }
  return encoder;
}

}  // namespace

PromptTemplate prompt_template(const Config& config) {
  const PromptConfig& prompt = config.prompt;
  if (prompt.chat) return {prompt.chat->user, std::nullopt, "", prompt.no_input_template};
  return {prompt.text, prompt.task, config.input_feature.value().column, prompt.no_input_template};
}

std::vector<std::string> prompt_columns(const Config& config) { return prompt_template(config).columns(); }

std::vector<Table::Column> text_columns(const Config& config) {
  const PromptTemplate prompt = prompt_template(config);
  if (prompt.columns().empty())
    throw ConfigError("prompt.template uses no column, so every prompt would be the same. Add {{a_column}} to it.");
  std::vector<Table::Column> columns;
  for (const std::string& name : prompt.columns()) columns.push_back({name});
  columns.push_back({config.output_feature.value().column});
  return columns;
}

RowEncoder text_encoder(const RawRows& raw) {
  TextEncoder encoder = prepare_prompts(raw);
  if (const std::optional<size_t> longest = raw.longest_prompt)
    return [encoder, longest](int64_t row) { return encoder.prompt_of(row, /*target=*/0, *longest); };
  const FeatureConfig& output = raw.config().output_feature.value();
  raw.handle_missing(output);
  if (output.category) {
    raw.drop_missing(output.column, /*blank_too=*/true);
    encoder.reserve_longest_label(raw.rows);
  }
  raw.refuse_unread_if(
      [](const std::string& name) { return name == "system" || name == "system_prompt" || name == "history"; },
      "Name it in prompt.template, or set prompt.chat.column and prompt.chat.completion_column.");
  return encoder;
}

}  // namespace finetune
