#pragma once

#include "picture/picture.h"

// The file formats. Their C libraries report errors by callbacks, from which we throw: C has unwind tables on Linux.
namespace finetune::pictures {

// A picture as its file stores it, not yet turned upright.
struct Decoded {
  Picture picture;
  std::string exif;
  std::string xmp;
};

Decoded decode_png(std::string_view bytes);
Decoded decode_jpeg(std::string_view bytes);
Decoded decode_webp(std::string_view bytes);

std::string encode_jpeg(const Picture& picture);

// Call with the header's size, before anything of that size is allocated.
void check_size(PictureSize size);

[[noreturn]] void refuse_damaged(std::string_view format, std::string_view cause);

}  // namespace finetune::pictures
