// Idefics3 and SmolVLM: a picture is cut into square tiles, which are followed by the whole picture as one tile.

#include "picture/processors/family.h"

namespace finetune::pictures {
namespace {

// Gives the longer side that length, and the other side what `adjust` makes of its share.
// The ratio is rounded as in Transformers, since truncation can show the last bit.
template <typename Adjust>
PictureSize with_longer_side(PictureSize size, int64_t length, Adjust adjust) {
  const double ratio = static_cast<double>(size.width) / static_cast<double>(size.height);
  const auto other = [&](double share) { return std::max<int64_t>(adjust(static_cast<int64_t>(share)), 1); };
  const auto longer = static_cast<double>(length);
  return size.width >= size.height ? PictureSize{length, other(longer / ratio)}
                                   : PictureSize{other(longer * ratio), length};
}

Picture cropped(const Picture& picture, int64_t left, int64_t top, PictureSize size) {
  Picture part = Picture::blank(size);
  for (int64_t y = 0; y < size.height; ++y) std::copy_n(picture.at(left, top + y), 3 * size.width, part.at(0, y));
  return part;
}

class Idefics3Processor final : public BasicProcessor {
 public:
  explicit Idefics3Processor(const ProcessorSettings& settings)
      : BasicProcessor(settings),
        split_(settings.flag("do_image_splitting")),
        longer_side_(settings.whole("size.longest_edge", 1, kLongestViewSide)),
        side_(settings.whole("max_image_size.longest_edge", 8, kLongestViewSide)),
        grid_side_(settings.grid_side("image_seq_len", 169)) {
    settings.require("do_resize", true);
    const int64_t tiles_across = whole_tiles(longer_side_) / side_;
    if (split_ && tiles_across > kMostTilesAcross)
      settings.fail("size.longest_edge", fmt::format("must be at most {}", kMostTilesAcross * side_));
    const ProcessorFiles& files = settings.files();
    const auto name =
        files.processor.get("processor_class", std::optional(files.image.get<std::string>("processor_class", "")));
    if (name != "SmolVLMProcessor") return;  // Idefics3Processor does not ask the tokenizer
    placeholder_ = settings.token("image_token", placeholder_);
    border_ = settings.token("fake_image_token", border_);
    whole_ = settings.token("global_image_token", whole_);
  }

  std::string mark() const override { return placeholder_; }
  std::string placeholder() const override { return placeholder_; }
  View largest_view() const override { return {{side_, side_}, grid_side_, grid_side_}; }

  std::string text(PictureSize size) const override {
    const std::string run = placeholders(largest_view());
    const auto [columns, rows] = tiles(size);
    std::string text;
    for (int64_t row = 1; row <= rows; ++row) {
      for (int64_t column = 1; column <= columns; ++column)
        text += fmt::format("{}<row_{}_col_{}>{}", border_, row, column, run);
      text += row < rows ? "\n" : "\n\n";
    }
    return text + border_ + whole_ + run + border_;
  }

  std::vector<View> views(PictureSize size) const override {
    const auto [columns, rows] = tiles(size);
    return std::vector((columns * rows) + 1, largest_view());
  }

  std::vector<Picture> cut(const Picture& picture) const override {
    const auto [columns, rows] = tiles(picture.size);
    Picture scaled = resize(picture, scaled_size(picture.size));
    if (rows > 0) scaled = resize(scaled, {columns * side_, rows * side_});
    std::vector<Picture> pixels;
    for (int64_t i = 0; i < columns * rows; ++i)
      pixels.push_back(cropped(scaled, i % columns * side_, i / columns * side_, {side_, side_}));
    pixels.push_back(resize(scaled, {side_, side_}));
    return pixels;
  }

 private:
  static constexpr int64_t kMostTilesAcross = 16;

  int64_t whole_tiles(int64_t pixels) const { return (pixels + side_ - 1) / side_ * side_; }

  PictureSize scaled_size(PictureSize size) const {
    return with_longer_side(size, longer_side_, [](int64_t share) { return share + (share % 2); });
  }

  // How many tiles there are across and down. A picture that fits one tile has none.
  PictureSize tiles(PictureSize size) const {
    if (!split_) return {};
    const PictureSize scaled = scaled_size(size);
    const PictureSize tiled = with_longer_side(scaled, whole_tiles(std::max(scaled.width, scaled.height)),
                                               [&](int64_t share) { return whole_tiles(std::max<int64_t>(share, 1)); });
    return tiled == PictureSize{side_, side_} ? PictureSize{} : PictureSize{tiled.width / side_, tiled.height / side_};
  }

  bool split_;
  int64_t longer_side_;
  int64_t side_;  // of a tile
  int64_t grid_side_;
  std::string placeholder_ = "<image>";
  std::string border_ = "<fake_token_around_image>";
  std::string whole_ = "<global-img>";
};

}  // namespace

ProcessorFamily idefics3_processor() {
  return {{"Idefics3ImageProcessor", "SmolVLMImageProcessor"},
          R"({"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364},
              "do_image_splitting": true})",
          {"size", "do_image_splitting"},
          make_processor<Idefics3Processor>};
}

}  // namespace finetune::pictures
