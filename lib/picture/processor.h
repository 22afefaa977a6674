#pragma once

#include <array>
#include <memory>
#include <optional>

#include "base/json.h"
#include "picture/picture.h"

namespace finetune {

// A view is what the tower takes at once: the resized picture, or one of its tiles. A view becomes a grid of tokens.
struct View {
  PictureSize size;  // in pixels
  int64_t rows = 0;  // of tokens
  int64_t columns = 0;

  int64_t tokens() const { return rows * columns; }
};

// The tower takes pixel * scale + shift, by channel.
struct PixelScale {
  std::array<float, 3> scale{};
  std::array<float, 3> shift{};
};

// A model's processor, as in Transformers: how a picture is cut into views, and which text stands for the picture.
// Safe to use from many threads at once. A picture of a shape that the processor cannot take is an InputError, to which
// the caller adds the picture's name.
class PictureProcessor {
 public:
  virtual ~PictureProcessor() = default;

  // What the chat template writes for a picture, and the processor replaces, such as <start_of_image>.
  virtual std::string mark() const = 0;
  // The replacement. It has one run of placeholder() for each view, in order, with other text between the runs.
  virtual std::string text(PictureSize size) const = 0;
  virtual std::string placeholder() const = 0;
  // What surrounds the mark where no chat template writes it, such as <|vision_start|><|image_pad|><|vision_end|>.
  virtual std::string mark_in_plain_text() const { return mark(); }

  virtual std::vector<View> views(PictureSize size) const = 0;
  // The pixels of each of those views.
  virtual std::vector<Picture> cut(const Picture& picture) const = 0;
  // The view that costs the tower most, of any picture.
  virtual View largest_view() const = 0;
  // The fewest and the most tokens that a picture is scaled to, about, in a family where those vary with its size.
  virtual std::optional<std::array<int64_t, 2>> token_limits() const { return std::nullopt; }
  virtual PixelScale pixel_scale() const = 0;

  // A hash of everything that affects the text and the pixels.
  virtual std::string fingerprint() const = 0;
};

// From the folder's processor_config.json and preprocessor_config.json. `overrides` is
// preprocessing.image_processor_kwargs: an object with keys of the image processor, or null. An unknown or unsupported
// override is a ConfigError. Null if the folder has no processor of a supported family.
std::unique_ptr<const PictureProcessor> load_picture_processor(const fs::path& folder, const Json& overrides = {});

// Writes the overrides into the folder's processor files, so that Transformers gives the same tokens.
void write_processor_overrides(const fs::path& folder, const Json& overrides);

}  // namespace finetune
