#pragma once

#include "picture/processor.h"
#include "picture/processor_settings.h"
#include "picture/resize.h"

namespace finetune::pictures {

constexpr int64_t kLongestViewSide = 4096;  // for a view of a fixed size

// What every family's processor shares. Unless a family cuts tiles, a picture is resized to its only view.
class BasicProcessor : public PictureProcessor {
 public:
  explicit BasicProcessor(const ProcessorSettings& settings);

  std::vector<Picture> cut(const Picture& picture) const override;
  PixelScale pixel_scale() const override { return pixel_scale_; }
  std::string fingerprint() const override;

 protected:
  Picture resize(const Picture& picture, PictureSize size) const { return resized(picture, size, resampling_); }
  std::string placeholders(const View& view) const;

 private:
  Resampling resampling_;
  PixelScale pixel_scale_;
  std::string settings_;
};

struct ProcessorFamily {
  std::vector<std::string> types;        // Transformers' image processors
  const char* defaults;                  // JSON: what that class takes for absent keys
  std::vector<std::string> overridable;  // beside the keys of every family. The tower's shape fixes the others
  std::unique_ptr<const PictureProcessor> (*make)(const ProcessorSettings&);
};

template <typename Processor>
std::unique_ptr<const PictureProcessor> make_processor(const ProcessorSettings& settings) {
  return std::make_unique<Processor>(settings);
}

ProcessorFamily gemma3_processor();
ProcessorFamily gemma4_processor();
ProcessorFamily idefics3_processor();
ProcessorFamily qwen_processor();

}  // namespace finetune::pictures
