// Gemma 4: every picture keeps its shape, and is scaled to fill a budget of tokens.

#include <cmath>

#include "picture/processors/family.h"

namespace finetune::pictures {
namespace {

int64_t read_token_budget(const ProcessorSettings& settings) {
  for (const int64_t budget : {70, 140, 280, 560, 1120}) {
    if (settings.value("max_soft_tokens") == budget) return budget;
  }
  settings.fail("max_soft_tokens", "must be 70, 140, 280, 560 or 1120");
}

class Gemma4Processor final : public BasicProcessor {
 public:
  explicit Gemma4Processor(const ProcessorSettings& settings)
      : BasicProcessor(settings),
        token_side_(settings.whole("patch_size", 1, 32) * settings.whole("pooling_kernel_size", 1, 8)),
        budget_(read_token_budget(settings)),
        placeholder_(settings.token("image_token", "<|image|>")),
        begin_(settings.token("boi_token", "<|image>")),
        end_(settings.token("eoi_token", "<image|>")) {
    settings.require("do_resize", true);
  }

  std::string mark() const override { return placeholder_; }
  std::string placeholder() const override { return placeholder_; }
  std::string text(PictureSize size) const override { return begin_ + placeholders(views(size).front()) + end_; }

  std::vector<View> views(PictureSize size) const override {
    const double scale = std::sqrt(static_cast<double>(budget_ * token_side_ * token_side_) /
                                   static_cast<double>(size.width * size.height));
    const auto tokens = [&](int64_t pixels) {
      return static_cast<int64_t>(scale * static_cast<double>(pixels) / static_cast<double>(token_side_));
    };
    if (tokens(size.height) == 0) return {grid(1, std::min(size.width / size.height, budget_))};
    if (tokens(size.width) == 0) return {grid(std::min(size.height / size.width, budget_), 1)};
    return {grid(tokens(size.height), tokens(size.width))};
  }

  View largest_view() const override { return grid(10, budget_ / 10); }
  // Whole rows and columns leave about a tenth of the budget unused.
  std::optional<std::array<int64_t, 2>> token_limits() const override { return {{budget_ - (budget_ / 10), budget_}}; }

 private:
  View grid(int64_t rows, int64_t columns) const {
    return {{columns * token_side_, rows * token_side_}, rows, columns};
  }

  int64_t token_side_;  // in pixels
  int64_t budget_;
  std::string placeholder_;
  std::string begin_;
  std::string end_;
};

}  // namespace

ProcessorFamily gemma4_processor() {
  return {{"Gemma4ImageProcessor"},
          R"({"resample": 3, "do_normalize": false, "image_mean": 0, "image_std": 1, "patch_size": 16,
              "pooling_kernel_size": 3, "max_soft_tokens": 280})",
          {"max_soft_tokens"},
          make_processor<Gemma4Processor>};
}

}  // namespace finetune::pictures
