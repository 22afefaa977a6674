#include <png.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <span>

#include "base/strings.h"
#include "picture/formats/formats.h"

namespace finetune::pictures {
namespace {

constexpr png_uint_32 kMostTextChunks = 64;  // each may unpack to 8 MB

struct PngReader {
  explicit PngReader(std::string_view bytes) : unread(bytes) {
    if (info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, &unread, [](png_structp reader, png_bytep out, size_t count) {
      auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reader));
      if (count > rest.size()) refuse_damaged("PNG", "it ends too soon");
      std::memcpy(out, rest.data(), count);
      rest.remove_prefix(count);
    });
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // check_size has the better message
    png_set_chunk_cache_max(png, kMostTextChunks);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  std::string_view unread;
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* cause) { refuse_damaged("PNG", cause); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
};

// ImageMagick keeps EXIF in a text chunk: three lines of heading, then hexadecimal.
std::string raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string digits(text);
  std::erase_if(digits, [](unsigned char digit) { return std::isspace(digit) != 0; });
  std::string bytes;
  for (size_t i = 0; i + 1 < digits.size(); i += 2)
    bytes += static_cast<char>(spelled_number<uint8_t>(std::string_view(digits).substr(i, 2), 16).value_or(0));
  return bytes;
}

void read_png_metadata(const PngReader& reader, Decoded& decoded) {
  png_textp texts = nullptr;
  const int count = png_get_text(reader.png, reader.info, &texts, nullptr);
  for (const png_text& text : std::span(texts, count)) {
    const std::string_view key = text.key;
    if (key == "XML:com.adobe.xmp") decoded.xmp = text.text;
    if (key == "Raw profile type exif") decoded.exif = raw_profile(text.text);
  }
  png_bytep exif = nullptr;
  png_uint_32 size = 0;
  if (png_get_eXIf_1(reader.png, reader.info, &size, &exif) != 0) decoded.exif.assign(exif, exif + size);
}

// Pillow clips 16-bit grey to 255, though it takes the high byte of every other 16-bit layout.
void clip_grey(uint8_t* row, int64_t width) {
  for (int64_t x = width - 1; x >= 0; --x) {
    const uint8_t grey = row[2 * x] != 0 ? 255 : row[(2 * x) + 1];
    std::fill_n(row + (3 * x), 3, grey);
  }
}

}  // namespace

Decoded decode_png(std::string_view bytes) {
  PngReader reader(bytes);
  png_structp png = reader.png;
  png_read_info(png, reader.info);
  const PictureSize size{png_get_image_width(png, reader.info), png_get_image_height(png, reader.info)};
  check_size(size);

  const bool deep_grey =
      png_get_color_type(png, reader.info) == PNG_COLOR_TYPE_GRAY && png_get_bit_depth(png, reader.info) == 16;
  if (!deep_grey) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
  }
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, reader.info);

  Decoded decoded{Picture::blank(size)};
  for (int pass = 0; pass < passes; ++pass) {
    for (int64_t y = 0; y < size.height; ++y) png_read_row(png, decoded.picture.at(0, y), nullptr);
  }
  for (int64_t y = 0; deep_grey && y < size.height; ++y) clip_grey(decoded.picture.at(0, y), size.width);
  png_read_end(png, reader.info);
  read_png_metadata(reader, decoded);
  return decoded;
}

}  // namespace finetune::pictures
