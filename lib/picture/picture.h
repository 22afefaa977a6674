#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Decodes and resizes pictures, to the same pixels as Pillow. A failure is an InputError that gives the cause and the
// fix; the caller adds the picture's name and row.
namespace finetune {

struct PictureSize {
  int64_t width = 0;
  int64_t height = 0;

  bool operator==(const PictureSize&) const = default;
};

struct Picture {
  PictureSize size;
  std::vector<uint8_t> rgb;  // [height, width, 3]

  static Picture blank(PictureSize size) { return {size, std::vector<uint8_t>(size.height * size.width * 3)}; }
  uint8_t* at(int64_t x, int64_t y) { return rgb.data() + (((y * size.width) + x) * 3); }
  const uint8_t* at(int64_t x, int64_t y) const { return rgb.data() + (((y * size.width) + x) * 3); }
};

// Pillow's own limit. A larger picture is refused from its header, before any pixel is decoded.
constexpr int64_t kMostPicturePixels = 89'478'485;

// PNG, JPEG or WebP, told by the content, and turned upright by its EXIF orientation. Alpha is dropped, and an
// animation gives its first frame.
Picture decode_picture(std::string_view bytes);

// A JPEG file of the picture, scaled down to fit a square of that side.
std::string thumbnail(const Picture& picture, int64_t side);

}  // namespace finetune
