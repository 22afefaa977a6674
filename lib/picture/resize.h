#pragma once

#include "picture/picture.h"

namespace finetune {

// With Pillow's numbers, which processors' files use.
enum class Resampling { Nearest = 0, Lanczos = 1, Bilinear = 2, Bicubic = 3 };

// The same bytes as Pillow's Image.resize.
Picture resized(const Picture& picture, PictureSize size, Resampling resampling);

}  // namespace finetune
