#pragma once

#include <span>

#include "base/json.h"
#include "base/strings.h"

// Where pictures stand in a text. A turn's content is always one string, in which noncharacters mark the pictures and
// the ends of its parts. Only the chat template sees a list of parts.
namespace finetune {

constexpr std::string_view kImageMark = "<image>";  // as users write it
constexpr std::string_view kPicturePart = "\uFDD0";
constexpr std::string_view kPartEnd = "\uFDD1";

// The content as Transformers' list of parts.
OrderedJson parts_of_content(std::string_view content);
// The content for people and for other programs, with <image> for each picture.
std::string readable_content(std::string content);

size_t count_marks(std::string_view text, std::string_view mark);
[[noreturn]] void refuse_picture_count(size_t pictures, size_t marks);

// The text that replaces each mark in turn.
struct PictureTexts {
  std::string mark;
  std::vector<std::string> texts;
};

// Another number of marks is an InputError. `spans` are bytes of the text, and move with it.
std::string expand_pictures(std::string text, const PictureTexts& pictures, std::span<Span> spans = {});

}  // namespace finetune
