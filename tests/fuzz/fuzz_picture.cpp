// Whatever decodes must have all of its pixels, and must give a thumbnail that decodes too.

#include "base/error.h"
#include "picture/picture.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  Picture picture;
  try {
    picture = decode_picture({data, size});
  } catch (const InputError&) {
    return 0;
  }
  const int64_t pixels = picture.size.width * picture.size.height;
  ensure(pixels > 0 && pixels <= kMostPicturePixels && std::ssize(picture.rgb) == 3 * pixels, "a picture is whole");
  const PictureSize small = decode_picture(thumbnail(picture, 16)).size;
  ensure(small.width <= 16 && small.height <= 16, "a thumbnail fits its square");
  return 0;
}
