// Gemma 3: every picture is stretched to one size.

#include "picture/processors/family.h"

namespace finetune::pictures {
namespace {

class Gemma3Processor final : public BasicProcessor {
 public:
  explicit Gemma3Processor(const ProcessorSettings& settings)
      : BasicProcessor(settings),
        placeholder_(settings.token("image_token", "<image_soft_token>")),
        begin_(settings.token("boi_token", "<start_of_image>")),
        end_(settings.token("eoi_token", "<end_of_image>")) {
    settings.require("do_resize", true);
    settings.require("do_pan_and_scan", false);
    view_.size = {settings.whole("size.width", 1, kLongestViewSide),
                  settings.whole("size.height", 1, kLongestViewSide)};
    view_.rows = view_.columns = settings.grid_side("image_seq_length", 256);
  }

  std::string mark() const override { return begin_; }
  std::string placeholder() const override { return placeholder_; }
  std::string text(PictureSize /*size*/) const override {
    return "\n\n" + begin_ + placeholders(view_) + end_ + "\n\n";
  }
  std::vector<View> views(PictureSize /*size*/) const override { return {view_}; }
  View largest_view() const override { return view_; }

 private:
  View view_;
  std::string placeholder_;
  std::string begin_;
  std::string end_;
};

}  // namespace

ProcessorFamily gemma3_processor() {
  return {{"Gemma3ImageProcessor"},
          R"({"resample": 2, "size": {"height": 224, "width": 224}, "do_pan_and_scan": false})",
          {"do_pan_and_scan"},
          make_processor<Gemma3Processor>};
}

}  // namespace finetune::pictures
