#include "picture/processors/family.h"

#include "base/sha256.h"

namespace finetune::pictures {
namespace {

// One number, or one for each channel.
std::array<double, 3> by_channel(const ProcessorSettings& settings, const std::string& key, double least) {
  constexpr double kMost = 1e6;
  const Json value = settings.value(key);
  const Json list = value.is_array() ? value : Json::array({value, value, value});
  const auto in_range = [&](const Json& number) { return number.is_number() && number >= least && number <= kMost; };
  if (list.size() != 3 || !std::all_of(list.begin(), list.end(), in_range))
    settings.fail(key, fmt::format("must be a number from {} to {}, or a list of three", least, kMost));
  return list.get<std::array<double, 3>>();
}

PixelScale read_pixel_scale(const ProcessorSettings& settings) {
  const Json factor = settings.flag("do_rescale") ? settings.value("rescale_factor") : Json(1);
  if (!factor.is_number() || factor <= 0 || factor > 1)
    settings.fail("rescale_factor", "must be above 0 and at most 1");
  const bool normalise = settings.flag("do_normalize");
  const auto mean = normalise ? by_channel(settings, "image_mean", -1e6) : std::array{0.0, 0.0, 0.0};
  const auto deviation = normalise ? by_channel(settings, "image_std", 1e-6) : std::array{1.0, 1.0, 1.0};
  PixelScale pixels;
  for (size_t channel = 0; channel < 3; ++channel) {
    pixels.scale[channel] = static_cast<float>(factor.get<double>() / deviation[channel]);
    pixels.shift[channel] = static_cast<float>(-mean[channel] / deviation[channel]);
  }
  return pixels;
}

}  // namespace

BasicProcessor::BasicProcessor(const ProcessorSettings& settings)
    : resampling_(static_cast<Resampling>(settings.whole("resample", 0, 3))),
      pixel_scale_(read_pixel_scale(settings)),
      settings_(settings.values().dump()) {}

std::vector<Picture> BasicProcessor::cut(const Picture& picture) const {
  std::vector<Picture> pixels;
  pixels.push_back(resize(picture, views(picture.size).front().size));
  return pixels;
}

// Any picture's text shows the tokens' names, and the settings outside the image processor.
std::string BasicProcessor::fingerprint() const { return sha256(settings_ + mark_in_plain_text() + text({1, 1})); }

std::string BasicProcessor::placeholders(const View& view) const {
  const std::string token = placeholder();
  std::string run;
  for (int64_t i = 0; i < view.tokens(); ++i) run += token;
  return run;
}

}  // namespace finetune::pictures
