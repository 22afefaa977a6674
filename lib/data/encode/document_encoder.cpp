#include <algorithm>

#include "data/encode/encoder.h"
#include "data/encode/markers.h"
#include "data/encode/missing.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

// After BOS, or after EOS where the tokenizer adds none, so that the first token is learned too.
RowEncoder document_starts(const Recipe& recipe, const Table& table) {
  const std::string& column = recipe.config().prompt.document_column.value();
  table.require(column, "prompt.text.column");
  return [&table, &tokenizer = recipe.tokenizer(), markers = Markers(recipe),
          index = table.index_of(column)](int64_t row) {
    Encoded text{tokenizer.encode(table.at(row, index).text, Tokenizer::Specials::Omit)};
    markers.remove_final_eos(text);
    Encoded result = markers.opened(text.input_ids);
    std::vector<int32_t>& ids = result.input_ids;
    if (!markers.has_opening() && (ids.empty() || ids[0] != markers.eos())) ids.insert(ids.begin(), markers.eos());
    return result;
  };
}

}  // namespace

// Each row starts with the last token of the one before, which it reads but does not learn.
RowEncoder document_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  RowEncoder starts = document_starts(recipe, table);
  const std::string& column = recipe.config().prompt.document_column.value();
  drop_blank(column, table, rows, notices);
  return [&recipe, &table, &column, starts = std::move(starts), eos = Markers(recipe).eos(),
          length = recipe.max_length()](int64_t row) {
    refuse_turns_as_text(recipe.config(), table.at(row, table.index_of(column)).text, column);
    std::vector<int32_t> ids = starts(row).input_ids;
    ids.push_back(eos);
    std::vector<Encoded> pieces;
    for (size_t first = 0; first + 1 < ids.size(); first += length - 1) {
      const std::span piece = std::span(ids).subspan(first, std::min(length, ids.size() - first));
      pieces.push_back({{piece.begin(), piece.end()}, {piece.begin(), piece.end()}});
      pieces.back().labels[0] = kNoLabel;
    }
    Encoded result = std::move(pieces.front());
    std::move(pieces.begin() + 1, pieces.end(), std::back_inserter(result.rest));
    return result;
  };
}

RowEncoder document_prompt_encoder(const Recipe& recipe, const Table& table) { return document_starts(recipe, table); }

}  // namespace finetune
