#include "text/picture_marks.h"

namespace finetune {

OrderedJson parts_of_content(std::string_view content) {
  OrderedJson parts = OrderedJson::array();
  for (std::string_view rest = content; !rest.empty() || parts.empty();) {
    const size_t end = std::min({rest.find(kPicturePart), rest.find(kPartEnd), rest.size()});
    if (end > 0 || rest.empty()) parts.push_back({{"type", "text"}, {"text", rest.substr(0, end)}});
    rest.remove_prefix(end);
    if (rest.starts_with(kPicturePart)) parts.push_back({{"type", "image"}});
    rest.remove_prefix(std::min(kPicturePart.size(), rest.size()));
  }
  return parts;
}

std::string readable_content(std::string content) {
  replace_all(content, kPicturePart, kImageMark);
  replace_all(content, kPartEnd, "");
  return content;
}

size_t count_marks(std::string_view text, std::string_view mark) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(mark, at)) != std::string_view::npos; at += mark.size()) ++count;
  return count;
}

void refuse_picture_count(size_t pictures, size_t marks) {
  throw InputError(
      R"(the row has {} picture{}, but {} place{} for one. Give each picture one <image> or {{"type": "image"}}.)",
      pictures, pictures == 1 ? "" : "s", marks, marks == 1 ? "" : "s");
}

std::string expand_pictures(std::string text, const PictureTexts& pictures, std::span<Span> spans) {
  if (pictures.texts.empty()) return text;
  if (const size_t marks = count_marks(text, pictures.mark); marks != pictures.texts.size()) {
    throw InputError(
        "the prompt has {} {} times, for {} picture{}. Keep that mark out of the text, put pictures in the user's "
        "turns, and use the model's own chat template.",
        pictures.mark, marks, pictures.texts.size(), pictures.texts.size() == 1 ? "" : "s");
  }
  size_t at = 0;
  for (const std::string& replacement : pictures.texts) {
    at = text.find(pictures.mark, at);
    text.replace(at, pictures.mark.size(), replacement);
    for (Span& span : spans) {
      for (size_t* offset : {&span.begin, &span.end})
        if (*offset > at)
          *offset = std::max(*offset, at + pictures.mark.size()) + replacement.size() - pictures.mark.size();
    }
    at += replacement.size();
  }
  return text;
}

}  // namespace finetune
