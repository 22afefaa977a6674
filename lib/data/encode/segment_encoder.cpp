// Axolotl's template-free rows: [{"label": false, "text": "<s>Q"}, {"label": true, "text": "A</s>"}].

#include "base/error.h"
#include "data/encode/encoder.h"
#include "data/encode/missing.h"
#include "data/encode/prompts.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

Encoded read_segments(const Table& table, int64_t row, const Tokenizer& tokenizer) {
  const Json segments = Json::parse(table.at(row, table.index_of(kSegments)).text, nullptr, /*allow_exceptions=*/false);
  const auto refuse = [] {
    throw InputError(R"(its segments are malformed. Write them as [{{"label": true, "text": "..."}}].)");
  };
  if (!segments.is_array()) refuse();
  Encoded result;
  for (const Json& segment : segments) {
    if (!segment.contains("label") || !segment["label"].is_boolean() || !segment.contains("text") ||
        !segment["text"].is_string())
      refuse();
    for (const int32_t id : tokenizer.encode(segment["text"].get<std::string>(), Tokenizer::Specials::Omit)) {
      result.input_ids.push_back(id);
      result.labels.push_back(segment["label"] == true ? id : kNoLabel);
    }
  }
  return result;
}

}  // namespace

RowEncoder segment_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  table.require(kSegments, "data in segments");
  drop_missing(kSegments, table, rows, notices);
  return [&recipe, &table, &tokenizer = recipe.tokenizer()](int64_t row) {
    Encoded result = read_segments(table, row, tokenizer);
    result.cut_to(recipe.max_length());
    return result;
  };
}

RowEncoder segment_prompt_encoder(const Recipe& recipe, const Table& table) {
  return [&table, &tokenizer = recipe.tokenizer()](int64_t row) {
    const Encoded whole = read_segments(table, row, tokenizer);
    return Encoded{question_of({whole.input_ids, whole.labels}).prompt};
  };
}

}  // namespace finetune
