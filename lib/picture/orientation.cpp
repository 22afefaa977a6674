#include "picture/orientation.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <memory>
#include <optional>

namespace finetune::pictures {
namespace {

std::optional<int64_t> exif_orientation(std::string exif) {
  constexpr std::string_view kHeading("Exif\0\0", 6);
  if (exif.empty()) return std::nullopt;
  if (!exif.starts_with(kHeading)) exif.insert(0, kHeading);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (!data) throw std::bad_alloc();
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // which would add default entries
  exif_data_load_data(data.get(), reinterpret_cast<const uint8_t*>(exif.data()), static_cast<unsigned>(exif.size()));
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr) return std::nullopt;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  if (entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) return exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG && entry->size >= 4) return exif_get_long(entry->data, order);
  return std::nullopt;
}

int64_t xmp_orientation(std::string_view xmp) {
  for (const std::string_view key : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t found = xmp.find(key);
    if (found != std::string_view::npos && found + key.size() < xmp.size()) return xmp[found + key.size()] - '0';
  }
  return 1;
}

}  // namespace

Picture upright(Decoded decoded) {
  const int64_t orientation = exif_orientation(std::move(decoded.exif)).value_or(xmp_orientation(decoded.xmp));
  if (orientation < 2 || orientation > 8) return std::move(decoded.picture);

  // The stored picture is mirrored along each axis or not, and then transposed or not.
  const bool mirror_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool mirror_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool transpose = orientation >= 5;
  const auto [width, height] = decoded.picture.size;
  Picture turned = Picture::blank(transpose ? PictureSize{height, width} : PictureSize{width, height});
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      const uint8_t* pixel = decoded.picture.at(mirror_x ? width - 1 - x : x, mirror_y ? height - 1 - y : y);
      std::copy_n(pixel, 3, transpose ? turned.at(y, x) : turned.at(x, y));
    }
  }
  return turned;
}

}  // namespace finetune::pictures
