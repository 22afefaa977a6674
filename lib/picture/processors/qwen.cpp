// Qwen3-VL and Qwen3.5: a picture keeps about its own size, within limits on its area.

#include <cmath>

#include "picture/processors/family.h"

namespace finetune::pictures {
namespace {

constexpr double kMostAspectRatio = 200;

// Despite their names, the edges in `size` are areas. The older keys, min_pixels and max_pixels, take precedence.
double read_area(const ProcessorSettings& settings, const std::string& older_key, const std::string& key) {
  const std::string& given = settings.value(older_key).is_null() ? key : older_key;
  return static_cast<double>(settings.whole(given, 1, kMostPicturePixels));
}

class QwenProcessor final : public BasicProcessor {
 public:
  explicit QwenProcessor(const ProcessorSettings& settings)
      : BasicProcessor(settings),
        token_side_(settings.whole("patch_size", 1, 64) * settings.whole("merge_size", 1, 8)),
        least_area_(read_area(settings, "min_pixels", "size.shortest_edge")),
        most_area_(read_area(settings, "max_pixels", "size.longest_edge")),
        placeholder_(settings.token("image_token", "<|image_pad|>")),
        begin_(settings.token("vision_start_token", "<|vision_start|>")),
        end_(settings.token("vision_end_token", "<|vision_end|>")) {
    settings.require("do_resize", true);
  }

  std::string mark() const override { return placeholder_; }
  std::string placeholder() const override { return placeholder_; }
  std::string mark_in_plain_text() const override { return begin_ + placeholder_ + end_; }
  std::string text(PictureSize size) const override { return placeholders(views(size).front()); }

  std::vector<View> views(PictureSize size) const override {
    const auto width = static_cast<double>(size.width);
    const auto height = static_cast<double>(size.height);
    const auto side = static_cast<double>(token_side_);
    if (std::max(width, height) / std::min(width, height) > kMostAspectRatio) {
      throw InputError("it has {} x {} pixels, and this model takes no side over {} times the other. Crop or pad it.",
                       size.width, size.height, kMostAspectRatio);
    }
    const View rounded = grid(std::nearbyint(height / side), std::nearbyint(width / side));  // halves go to even
    const auto area = static_cast<double>(rounded.size.width * rounded.size.height);
    if (area > most_area_) {
      const double shrink = std::sqrt(height * width / most_area_);
      return {
          grid(std::max(1.0, std::floor(height / shrink / side)), std::max(1.0, std::floor(width / shrink / side)))};
    }
    if (area < least_area_) {
      const double grow = std::sqrt(least_area_ / (height * width));
      return {grid(std::ceil(height * grow / side), std::ceil(width * grow / side))};
    }
    return {rounded};
  }

  // The most area can be exceeded: by a picture that is shrunk to less than one row, or one that is enlarged.
  View largest_view() const override {
    const auto token_area = static_cast<double>(token_side_ * token_side_);
    const double least = least_area_ / token_area;
    const double most = most_area_ / token_area;
    View largest = grid(1, std::max(1.0, std::floor(std::sqrt(kMostAspectRatio * most))));
    for (int64_t count = 1; count <= std::lround(std::sqrt(std::max(least, most))) + 1; ++count) {
      const auto rows = static_cast<double>(count);
      const double thinnest = std::max(rows - 1, std::sqrt(least / kMostAspectRatio));  // that rounds up to `rows`
      const double enlarged = thinnest <= rows && rows - 1 <= std::sqrt(least) ? std::ceil(least / thinnest) : 0;
      const View view = grid(rows, std::max(std::floor(most / rows), enlarged));
      if (view.tokens() >= largest.tokens()) largest = view;
    }
    return largest;
  }

  std::optional<std::array<int64_t, 2>> token_limits() const override {
    const auto token_area = static_cast<double>(token_side_ * token_side_);
    const int64_t least = std::lround(std::ceil(least_area_ / token_area));
    return {{least, std::max(least, static_cast<int64_t>(most_area_ / token_area))}};
  }

 private:
  View grid(double rows, double columns) const {
    return {
        {std::lround(columns) * token_side_, std::lround(rows) * token_side_}, std::lround(rows), std::lround(columns)};
  }

  int64_t token_side_;  // in pixels
  double least_area_;
  double most_area_;
  std::string placeholder_;
  std::string begin_;
  std::string end_;
};

}  // namespace

ProcessorFamily qwen_processor() {
  return {{"Qwen2VLImageProcessor"},
          R"({"resample": 3, "size": {"shortest_edge": 3136, "longest_edge": 1003520}, "patch_size": 14,
              "merge_size": 2, "image_mean": [0.48145466, 0.4578275, 0.40821073],
              "image_std": [0.26862954, 0.26130258, 0.27577711]})",
          {"size", "min_pixels", "max_pixels"},
          make_processor<QwenProcessor>};
}

}  // namespace finetune::pictures
