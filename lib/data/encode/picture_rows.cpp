#include "data/encode/picture_rows.h"

#include "text/jinja/value.h"

namespace finetune {
namespace {

constexpr std::array kUsualPictureColumns = {"images", "image"};

// A cell holds one source, or a list: in a CSV file as JSON, or as pandas prints a list.
OrderedJson sources_in(const Cell& cell) {
  std::string text(trim(cell.text));
  if (text.empty()) return OrderedJson::array();
  if (text.starts_with("['") && text.find('"') == std::string::npos) std::ranges::replace(text, '\'', '"');
  OrderedJson value = text.starts_with('[') || text.starts_with('{') ? jinja::parse_exactly(text) : OrderedJson();
  if (value.is_array()) return value;
  return OrderedJson::array({value.is_object() ? value : OrderedJson(trim(cell.text))});
}

// Tallies the cells of a usual column. The flag says whether they are pictures: `image` may also name a container.
std::pair<Table::Tally, bool> survey(const Table& table, const std::string& column) {
  Table::Tally filled;
  bool has_pictures = column == kUsualPictureColumns[0];
  for (int64_t row = table.size() - 1; row >= 0; --row) {
    const std::string_view text = trim(table.cell(row, column).text);
    if (text.empty() || text == "[]") continue;
    filled = {filled.rows + 1, row};
    has_pictures = has_pictures || names_picture(text);
  }
  return {filled, has_pictures};
}

}  // namespace

std::vector<Table::Column> picture_columns(const Config& config) {
  const PromptConfig& prompt = config.prompt;
  std::vector<std::string> names = prompt.image_columns.value_or(std::vector<std::string>());
  if (!prompt.image_columns && prompt.chat && !prompt.chat->user)
    names.assign(kUsualPictureColumns.begin(), kUsualPictureColumns.end());
  return transformed(names, [](const std::string& name) { return Table::Column{name, /*holds_lists=*/true}; });
}

PictureCells::PictureCells(const RawRows& raw) : table_(raw.table), optional_(!raw.config().prompt.image_columns) {
  const bool sees = raw.recipe.pictures().sees();
  for (const Table::Column& column : picture_columns(raw.config())) {
    if (!optional_) table_.require(column.name, "prompt.image_columns");
    if (!table_.in_any_file(column.name)) continue;
    const auto [filled, has_pictures] = optional_ ? survey(table_, column.name) : std::pair{Table::Tally(), true};
    if (!optional_ || (has_pictures && sees)) {
      columns_.push_back(column.name);
    } else if (filled.rows > 0 && has_pictures) {
      raw.refuse_unread(column.name, filled, raw.recipe.pictures().blindness());
    } else if (filled.rows > 0 && !raw.config().preprocessing.ignore_unread_columns) {
      raw.notices.warn("Nothing reads the column \"{}\", in {}. If it has pictures, name it in prompt.image_columns.",
                       column.name, table_.describe(filled));
    }
  }
  for (const auto& [name, rows] : table_.unread()) {
    if (sees && optional_ && std::ranges::count(kUsualPictureColumns, ascii_lower(trim(name))) > 0)
      raw.refuse_unread(name, rows, "If the model should see its pictures, name it in prompt.image_columns.");
  }
}

OrderedJson PictureCells::sources(int64_t row) const {
  OrderedJson all = columns_.empty() ? OrderedJson() : OrderedJson::array();
  for (const std::string& column : columns_) {
    const Cell cell = table_.cell(row, column);
    if (!optional_ && trim(cell.text).empty())
      throw InputError("'{}' names no picture. Give one, or write [] for a row that has none.", column);
    for (const OrderedJson& source : sources_in(cell)) all.push_back(source);
  }
  return all;
}

// Data from a pipe or from a flag has no folder of its own.
fs::path PictureCells::folder(int64_t row) const {
  const fs::path file = table_.origin(row).file;
  std::error_code unknown;
  return fs::is_regular_file(file, unknown) ? file.parent_path() : fs::path();
}

RowPictures::RowPictures(const Recipe& recipe, const std::vector<OrderedJson>& sources, const fs::path& folder)
    : recipe_(recipe),
      pictures_(transformed(sources, [&](const OrderedJson& one) { return recipe.pictures().add(one, folder); })) {}

PictureTexts RowPictures::in_chat() const {
  if (empty()) return {};
  const PictureProcessor& processor = recipe_.pictures().processor();
  return {processor.mark(), transformed(pictures_, [&](const auto& picture) { return processor.text(picture->size); })};
}

PictureTexts RowPictures::in_plain_text() const {
  PictureTexts shown = in_chat();
  for (std::string& text : shown.texts)
    text = expand_pictures(recipe_.pictures().processor().mark_in_plain_text(), {shown.mark, {text}});
  return {std::string(kImageMark), shown.texts};
}

int64_t RowPictures::tokens_in_plain_text() const {
  return std::ssize(recipe_.tokenizer().encode(join(in_plain_text().texts, ""), Tokenizer::Specials::Omit));
}

void RowPictures::place(Encoded& row) const {
  if (empty()) return;
  const PictureProcessor& processor = recipe_.pictures().processor();
  const int32_t placeholder = placeholder_id(processor, recipe_.tokenizer());
  TokenIds& ids = row.input_ids;
  auto end = ids.begin();
  const auto refuse = [&] {
    throw InputError("the text has {}, which stands for a picture's tokens. Remove it.", processor.placeholder());
  };
  for (const auto& picture : pictures_) {
    for (ViewKey key = picture->first_key(); const View& view : processor.views(picture->size)) {
      const auto first = std::find(end, ids.end(), placeholder);
      end = std::find_if(first, ids.end(), [&](int32_t id) { return id != placeholder; });
      if (end - first != view.tokens()) refuse();
      ViewTokens{key++, first - ids.begin(), view.tokens(), view.columns}.write(ids);
    }
  }
  if (std::find(end, ids.end(), placeholder) != ids.end()) refuse();
  row.pictures = pictures_;
}

int32_t placeholder_id(const PictureProcessor& processor, const Tokenizer& tokenizer) {
  const TokenIds ids = tokenizer.encode(processor.placeholder(), Tokenizer::Specials::Omit);
  if (ids.size() == 1) return ids[0];
  throw InputError("the tokenizer has no token {} for pictures. Use the model's own tokenizer.",
                   processor.placeholder());
}

}  // namespace finetune
