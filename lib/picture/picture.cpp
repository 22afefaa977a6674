#include "picture/picture.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "picture/orientation.h"
#include "picture/resize.h"

namespace finetune {
namespace pictures {

void check_size(PictureSize size) {
  constexpr int64_t kLongestSide = 1'000'000;  // bounds the weights of a resize
  if (size.width * size.height > kMostPicturePixels) {
    throw InputError("it has {} x {} pixels, and the limit is {} in all. Scale it down.", size.width, size.height,
                     kMostPicturePixels);
  }
  if (std::max(size.width, size.height) > kLongestSide) {
    throw InputError("it has {} x {} pixels, and the limit is {} on a side. Scale it down.", size.width, size.height,
                     kLongestSide);
  }
}

void refuse_damaged(std::string_view format, std::string_view cause) {
  throw InputError("the {} file is damaged ({}). Replace it with a sound copy.", format, cause);
}

}  // namespace pictures

namespace {

bool has_at(std::string_view bytes, size_t offset, std::string_view signature) {
  return bytes.size() >= offset && bytes.substr(offset).starts_with(signature);
}

// What the file is instead, and the fix.
std::string describe_other_file(std::string_view bytes) {
  const auto convert = [](const char* format) { return fmt::format("it is {} file. Convert it", format); };
  if (bytes.empty()) return "it is empty. Replace it";
  if (bytes.starts_with("version https://git-lfs")) return "it is a Git LFS pointer. Run `git lfs pull`";
  if (bytes.starts_with("GIF8")) return convert("a GIF");
  if (bytes.starts_with("BM")) return convert("a BMP");
  if (bytes.starts_with("II*") || bytes.starts_with({"MM\0*", 4})) return convert("a TIFF");
  if (bytes.starts_with("%PDF")) return convert("a PDF");
  if (has_at(bytes, 4, "ftyp")) return convert("a HEIC, AVIF or video");
  if (trim(bytes.substr(0, 256)).starts_with('<'))
    return "it is HTML or SVG, perhaps a web server's error page. Replace it";
  return "its format is unknown. Convert or replace it";
}

pictures::Decoded decode_as_stored(std::string_view bytes) {
  if (bytes.starts_with("\x89PNG")) return pictures::decode_png(bytes);
  if (bytes.starts_with("\xff\xd8\xff")) return pictures::decode_jpeg(bytes);
  if (bytes.starts_with("RIFF") && has_at(bytes, 8, "WEBP")) return pictures::decode_webp(bytes);
  throw InputError("{}: only PNG, JPEG and WebP are read.", describe_other_file(bytes));
}

}  // namespace

Picture decode_picture(std::string_view bytes) { return pictures::upright(decode_as_stored(bytes)); }

std::string thumbnail(const Picture& picture, int64_t side) {
  const int64_t longest = std::max({picture.size.width, picture.size.height, side});
  const auto scaled = [&](int64_t length) { return std::max<int64_t>(1, ((length * side) + (longest / 2)) / longest); };
  const PictureSize size{scaled(picture.size.width), scaled(picture.size.height)};
  return pictures::encode_jpeg(resized(picture, size, Resampling::Bicubic));
}

}  // namespace finetune
