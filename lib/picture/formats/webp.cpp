#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "picture/formats/formats.h"

namespace finetune::pictures {
namespace {

std::string webp_chunk(const WebPDemuxer* file, const char* name) {
  WebPChunkIterator found;
  if (WebPDemuxGetChunk(file, name, 1, &found) == 0) return {};
  std::string content(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return content;
}

}  // namespace

// A still picture is read as an animation of one frame.
Decoded decode_webp(std::string_view bytes) {
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data), WebPDemuxDelete);
  if (!file) refuse_damaged("WebP", "it ends too soon, or its header is wrong");
  const PictureSize size{WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH),
                         WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT)};
  check_size(size);

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> frames(WebPAnimDecoderNew(&data, nullptr),
                                                                            WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int time = 0;
  if (!frames || WebPAnimDecoderGetNext(frames.get(), &rgba, &time) == 0)
    refuse_damaged("WebP", "its pixels cannot be decoded");

  Decoded decoded{Picture::blank(size), webp_chunk(file.get(), "EXIF"), webp_chunk(file.get(), "XMP ")};
  for (int64_t i = 0; i < size.width * size.height; ++i) std::copy_n(rgba + (4 * i), 3, &decoded.picture.rgb[3 * i]);
  return decoded;
}

}  // namespace finetune::pictures
