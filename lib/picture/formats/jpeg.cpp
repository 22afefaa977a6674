#include <array>
#include <cstdio>  // jpeglib.h needs FILE
#include <cstdlib>
#include <memory>

// clang-format off: jerror.h depends on the settings in jpeglib.h
#include <jerror.h>
#include <jpeglib.h>
// clang-format on

#include "picture/formats/formats.h"

namespace finetune::pictures {
namespace {

constexpr int kMostScans = 500;  // each passes over the whole picture, and may take only a few bytes
constexpr int kThumbnailQuality = 80;

[[noreturn]] void throw_jpeg_error(j_common_ptr codec) {
  if (codec->err->msg_code == JWRN_JPEG_EOF) refuse_damaged("JPEG", "it ends too soon");
  std::array<char, JMSG_LENGTH_MAX> cause{};
  codec->err->format_message(codec, cause.data());
  refuse_damaged("JPEG", cause.data());
}

// Where data is missing or corrupt, libjpeg only warns and invents pixels. A few warnings are about cameras' habits.
void judge_jpeg_message(j_common_ptr codec, int level) {
  const int code = codec->err->msg_code;
  const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                        code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !harmless) throw_jpeg_error(codec);
}

template <typename State>
struct JpegCodec : State {
  JpegCodec() : State{} {
    this->err = jpeg_std_error(&errors);
    errors.error_exit = throw_jpeg_error;
    errors.emit_message = judge_jpeg_message;
  }
  JpegCodec(const JpegCodec&) = delete;
  JpegCodec& operator=(const JpegCodec&) = delete;
  ~JpegCodec() { jpeg_destroy(reinterpret_cast<j_common_ptr>(static_cast<State*>(this))); }

  jpeg_error_mgr errors{};
};

void limit_scans(j_common_ptr codec) {
  if (reinterpret_cast<j_decompress_ptr>(codec)->input_scan_number > kMostScans)
    refuse_damaged("JPEG", "it has too many scans");
}

void read_jpeg_metadata(const jpeg_decompress_struct& reader, Decoded& decoded) {
  for (jpeg_saved_marker_ptr marker = reader.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (content.starts_with("Exif") && decoded.exif.empty()) decoded.exif = content;
    if (content.starts_with("http://ns.adobe.com/xap/1.0/")) decoded.xmp = content;
  }
}

// Pillow takes every CMYK file to be inverted, as Adobe's are, and uses no colour profile.
void inks_to_rgb(const std::vector<uint8_t>& inks, uint8_t* rgb) {
  for (size_t x = 0; x < inks.size(); x += 4) {
    const int light = inks[x + 3];
    for (size_t channel = 0; channel < 3; ++channel)
      *rgb++ = static_cast<uint8_t>(light - ((((255 - inks[x + channel]) * light) + 127) / 255));
  }
}

}  // namespace

Decoded decode_jpeg(std::string_view bytes) {
  JpegCodec<jpeg_decompress_struct> reader;
  jpeg_create_decompress(&reader);
  jpeg_progress_mgr progress{.progress_monitor = limit_scans};
  reader.progress = &progress;
  jpeg_mem_src(&reader, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  jpeg_save_markers(&reader, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&reader, TRUE);
  const PictureSize size{reader.image_width, reader.image_height};
  check_size(size);

  const bool has_inks = reader.num_components == 4;
  reader.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&reader);
  Decoded decoded{Picture::blank(size)};
  std::vector<uint8_t> inks(has_inks ? 4 * size.width : 0);
  for (int64_t y = 0; y < size.height; ++y) {
    uint8_t* row = has_inks ? inks.data() : decoded.picture.at(0, y);
    jpeg_read_scanlines(&reader, &row, 1);
    inks_to_rgb(inks, decoded.picture.at(0, y));
  }
  read_jpeg_metadata(reader, decoded);
  return decoded;
}

std::string encode_jpeg(const Picture& picture) {
  JpegCodec<jpeg_compress_struct> writer;
  jpeg_create_compress(&writer);
  uint8_t* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&writer, &bytes, &size);
  writer.image_width = static_cast<JDIMENSION>(picture.size.width);
  writer.image_height = static_cast<JDIMENSION>(picture.size.height);
  writer.input_components = 3;
  writer.in_color_space = JCS_RGB;
  jpeg_set_defaults(&writer);
  jpeg_set_quality(&writer, kThumbnailQuality, TRUE);
  jpeg_start_compress(&writer, TRUE);
  for (int64_t y = 0; y < picture.size.height; ++y) {
    auto* row = const_cast<uint8_t*>(picture.at(0, y));
    jpeg_write_scanlines(&writer, &row, 1);
  }
  jpeg_finish_compress(&writer);
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(bytes, std::free);
  return {bytes, bytes + size};
}

}  // namespace finetune::pictures
