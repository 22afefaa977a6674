#pragma once

#include "picture/formats/formats.h"

namespace finetune::pictures {

// Obeys the orientation in EXIF or, failing that, in XMP. Metadata that cannot be read leaves the picture as stored.
Picture upright(Decoded decoded);

}  // namespace finetune::pictures
