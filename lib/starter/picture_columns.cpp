#include "starter/picture_columns.h"

#include "base/regex.h"
#include "base/strings.h"
#include "data/picture_cache.h"

namespace finetune {

// A cell may be a source, or JSON that holds some: a list, or the datasets library's {"bytes", "path"}.
void survey_picture(std::string_view cell, const fs::path& file, ColumnSurvey& column) {
  static const Regex kFileName =
      Regex::for_searching(R"((?i)^[^\n]+\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic|avif)(?:\?\S*)?$)");
  static const Regex kStructured = Regex::for_searching(R"re(^(?:\[\s*["']|\[?\s*\{\s*"(?:bytes|path|url)"))re");
  const std::string start(utf8_prefix(cell, 1024));
  std::vector<std::string> sources = {start};
  if (kStructured.is_found_in(start)) sources = split(start, start.starts_with("['") ? '\'' : '"');
  const auto is_inside = [](const std::string& source) {
    return source.starts_with("data:image") || source.starts_with(picture_cache::kReference);
  };
  std::erase_if(sources,
                [&](const std::string& source) { return !is_inside(source) && !kFileName.is_found_in(source); });
  column.named_pictures += sources.empty() ? 0 : 1;
  for (std::string& source : sources) {
    std::ranges::replace(source, '\\', '/');
    std::error_code unknown;
    column.has_pictures |= is_inside(source) || fs::is_regular_file(file.parent_path() / source, unknown);
  }
}

Surveyed picture_columns_in(const DataSurvey& data) {
  const Surveyed named = filtered(data.all(), std::mem_fn(&ColumnSurvey::names_pictures));
  const Surveyed found = filtered(named, std::mem_fn(&ColumnSurvey::has_pictures));
  return !found.empty() ? found : filtered(named, [](const ColumnSurvey* column) {
    return is_called(*column, R"(\b(?:image|img|picture|photo|screenshot)s?(?: (?:paths?|files?|file ?names?))?$)");
  });
}

const ColumnSurvey* answer_to_picture(const ColumnSurvey& column) {
  return is_called(column, "^(?:question|query|instruction|input|problem)$") ? nullptr : &column;
}

}  // namespace finetune
