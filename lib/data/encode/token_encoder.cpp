#include "data/encode/prompts.h"
#include "data/encode/raw_rows.h"

// Rows that no template shapes: token ids, labelled segments of text, and documents.
namespace finetune {
namespace {

constexpr std::string_view kSeparators = ", \t\r\n";
constexpr std::array kLossMasks = {"completion_mask", "assistant_masks", "loss_mask"};  // 0 where nothing is learned

// A JSON list, or what NumPy prints into a CSV cell: [1 2 3].
TokenIds read_integers(std::string_view cell, std::string_view column) {
  std::string_view rest = trim(cell);
  if (rest.starts_with('[') && rest.ends_with(']')) rest = rest.substr(1, rest.size() - 2);
  TokenIds values;
  for (size_t start = 0; (start = rest.find_first_not_of(kSeparators)) != std::string_view::npos;) {
    rest.remove_prefix(start);
    const std::string_view word = rest.substr(0, rest.find_first_of(kSeparators));
    const std::optional<int32_t> number = spelled_number<int32_t>(word);
    const std::string truth = number || column.find("mask") == std::string_view::npos ? "" : ascii_lower(word);
    if (!number && truth != "true" && truth != "false")
      throw InputError("{} holds {}. Write a list of whole numbers, such as [1, 2, 3].", column, excerpt(word));
    values.push_back(number.value_or(truth == "true" ? 1 : 0));
    rest.remove_prefix(word.size());
  }
  return values;
}

Encoded read_ids(const Table& table, int64_t row) {
  const TokenIds ids = read_integers(table.cell(row, "input_ids").text, "input_ids");
  // A column with one value for each token, or `usual` if the row lacks the column.
  const auto per_token = [&](const char* column, const TokenIds& usual) {
    const Cell cell = table.cell(row, column);
    TokenIds values = cell.missing() ? usual : read_integers(cell.text, column);
    if (values.size() == ids.size()) return values;
    throw InputError("input_ids has {} tokens but {} has {}. Give one for each token.", ids.size(), column,
                     values.size());
  };
  const TokenIds ones(ids.size(), 1);
  const TokenIds labels = per_token("labels", ids);
  const auto masks = transformed(kLossMasks, [&](const char* column) { return per_token(column, ones); });
  const TokenIds attended = per_token("attention_mask", ones);
  Encoded result;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (attended[i] == 0) continue;  // padding
    const bool learned = std::ranges::all_of(masks, [&](const TokenIds& mask) { return mask[i] != 0; });
    result.input_ids.push_back(ids[i]);
    result.labels.push_back(learned ? labels[i] : kNoLabel);
  }
  return result;
}

// Axolotl's template-free rows: [{"label": false, "text": "<s>Q"}, {"label": true, "text": "A</s>"}].
Encoded read_segments(const Table& table, int64_t row, const Tokenizer& tokenizer) {
  const Json segments = Json::parse(table.cell(row, kSegments).text, nullptr, /*allow_exceptions=*/false);
  const auto is_segment = [](const Json& own) {
    return own.contains("label") && own["label"].is_boolean() && own.contains("text") && own["text"].is_string();
  };
  if (!segments.is_array() || !std::all_of(segments.begin(), segments.end(), is_segment))
    throw InputError(R"(the row's segments are malformed. Write them as [{{"label": true, "text": "..."}}].)");
  Encoded result;
  for (const Json& segment : segments) {
    for (const int32_t id : tokenizer.encode(segment["text"].get<std::string>(), Tokenizer::Specials::Omit)) {
      result.input_ids.push_back(id);
      result.labels.push_back(segment["label"] == true ? id : kNoLabel);
    }
  }
  return result;
}

// Cuts a document into examples. Each example starts with the previous example's last token, without a label.
Encoded cut_document(std::span<const int32_t> ids, size_t length) {
  std::vector<Encoded> pieces;
  for (size_t first = 0; first + 1 < ids.size(); first += length - 1) {
    const std::span piece = ids.subspan(first, std::min(length, ids.size() - first));
    pieces.push_back({{piece.begin(), piece.end()}, {piece.begin(), piece.end()}});
    pieces.back().labels[0] = kNoLabel;
  }
  return Encoded::of(std::move(pieces));
}

}  // namespace

std::vector<Table::Column> token_columns() {
  std::vector<Table::Column> columns = {{"input_ids", true}, {"labels", true}, {"attention_mask", true}};
  for (const char* mask : kLossMasks) columns.push_back({mask, true});
  columns.push_back({kSegments, true});
  return columns;
}

RowEncoder token_encoder(const RawRows& raw) {
  raw.table.require("input_ids", "data that is already tokenised");
  const auto may_mask = [](const std::string& name) {
    return name.find("mask") != std::string::npos || name.find("weight") != std::string::npos || name == "label";
  };
  if (raw.answered()) {
    raw.drop_missing("input_ids");
    raw.refuse_unread_if(may_mask, "Give `labels`, with -100 where nothing is learned.");
  }
  return [&table = raw.table, answered = raw.answered(), length = raw.recipe.max_length()](int64_t row) {
    Encoded whole = read_ids(table, row);
    if (answered) {
      whole.cut_to(length);
      return whole;
    }
    // A row in which every token is a label has no separate answer, so the whole row is the prompt.
    const bool has_answer = std::ranges::count(whole.labels, kNoLabel) > 0;
    return Encoded{has_answer ? question_of({whole.input_ids, whole.labels}).prompt : whole.input_ids};
  };
}

RowEncoder token_pair_encoder(const RawRows& raw) {
  raw.drop_missing(kChosenIds);
  const bool reads_rejected = !raw.config().trainer.preference.rejected_column.empty();
  return [&table = raw.table, reads_rejected, length = raw.recipe.max_length()](int64_t row) {
    const auto ids = [&](const char* column) { return Encoded{read_integers(table.cell(row, column).text, column)}; };
    std::vector<Encoded> answers = {ids(kChosenIds)};
    if (reads_rejected && !table.cell(row, kRejectedIds).missing()) answers.push_back(ids(kRejectedIds));
    Encoded prompt = ids("prompt_ids");
    const CellTokens whole = {{0, prompt.input_ids.size()}};
    cut_cells(prompt, whole, excess_tokens(whole[0].end, whole, longest_of(answers), length));
    return join_answers(prompt, std::move(answers), length);
  };
}

RowEncoder segment_encoder(const RawRows& raw) {
  if (raw.answered()) {
    raw.table.require(kSegments, "data in segments");
    raw.drop_missing(kSegments);
  }
  return [&table = raw.table, &tokenizer = raw.recipe.tokenizer(), answered = raw.answered(),
          length = raw.recipe.max_length()](int64_t row) {
    Encoded whole = read_segments(table, row, tokenizer);
    if (!answered) return Encoded{question_of({whole.input_ids, whole.labels}).prompt};
    whole.cut_to(length);
    return whole;
  };
}

RowEncoder document_encoder(const RawRows& raw) {
  const std::string& column = raw.config().prompt.document_column.value();
  raw.table.require(column, "prompt.text.column");
  const Markers markers(raw.recipe);
  if (raw.answered()) raw.drop_missing(column, /*blank_too=*/true);
  return [&recipe = raw.recipe, &table = raw.table, &column, markers, answered = raw.answered()](int64_t row) {
    const std::string_view text = table.cell(row, column).text;
    if (answered) refuse_turns_as_text(recipe.config(), text, column);
    TokenIds ids =
        markers.opened(markers.without_eos(recipe.tokenizer().encode(text, Tokenizer::Specials::Omit))).input_ids;
    // If the tokenizer adds no BOS, an EOS comes first, so that the text's first token is learned too.
    if (!markers.has_opening() && (ids.empty() || ids[0] != markers.eos())) ids.insert(ids.begin(), markers.eos());
    if (!answered) return Encoded{std::move(ids)};
    ids.push_back(markers.eos());
    return cut_document(ids, recipe.max_length());
  };
}

}  // namespace finetune
