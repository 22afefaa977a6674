// A resize is one pass along each axis. Each pass sums bytes times fixed-point weights, and rounds to bytes.

#include "picture/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#ifdef __x86_64__
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

namespace finetune {
namespace {

constexpr int kWeightBits = 22;     // leaves 8 bits for a byte, and 2 for the sign and the overshoot
constexpr int64_t kStripRows = 32;  // that a horizontal pass takes at once
constexpr int64_t kLanes = 3 * kStripRows;

double triangle(double x) { return std::max(0.0, 1 - std::abs(x)); }

// Keys' cubic, with a = -0.5.
double cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (((1.5 * x) - 2.5) * x * x) + 1;
  return x < 2 ? (((((x - 5) * x) + 8) * x) - 4) * -0.5 : 0;
}

double lanczos(double x) {
  const auto sinc = [](double t) { return t == 0 ? 1 : std::sin(t * std::numbers::pi) / (t * std::numbers::pi); };
  return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

// The weights of one output position, for the input positions from `first` on.
struct Taps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

std::vector<Taps> filter_taps(int64_t from, int64_t to, double (*filter)(double), double radius) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(step, 1.0);  // shrinking widens the filter
  std::vector<Taps> all(to);
  std::vector<double> exact;
  for (int64_t i = 0; i < to; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    const auto edge = [&](double x) { return std::clamp<int64_t>(static_cast<int64_t>(std::floor(x + 0.5)), 0, from); };
    all[i].first = edge(centre - (radius * stretch));
    exact.clear();
    for (int64_t x = all[i].first; x < edge(centre + (radius * stretch)); ++x)
      exact.push_back(filter((static_cast<double>(x) - centre + 0.5) * (1 / stretch)));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact)
      all[i].weights.push_back(static_cast<int32_t>(std::lround(weight / sum * (1 << kWeightBits))));
  }
  return all;
}

// The position is a running sum, as in Pillow, whose rounding errors decide ties.
std::vector<Taps> nearest_taps(int64_t from, int64_t to) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  std::vector<Taps> all(to);
  double centre = step / 2;
  for (Taps& taps : all) {
    taps = {std::min(static_cast<int64_t>(centre), from - 1), {1 << kWeightBits}};
    centre += step;
  }
  return all;
}

std::vector<Taps> axis_taps(int64_t from, int64_t to, Resampling resampling) {
  if (resampling == Resampling::Bilinear) return filter_taps(from, to, triangle, 1);
  if (resampling == Resampling::Bicubic) return filter_taps(from, to, cubic, 2);
  if (resampling == Resampling::Lanczos) return filter_taps(from, to, lanczos, 3);
  return nearest_taps(from, to);
}

[[gnu::always_inline]] inline void blend_lanes(const uint8_t* in, int64_t stride, const std::vector<int32_t>& weights,
                                               int64_t lanes, uint8_t* out) {
  std::array<int32_t, kLanes> sums;
  sums.fill(1 << (kWeightBits - 1));
  for (const int32_t weight : weights) {
    for (int64_t lane = 0; lane < lanes; ++lane) sums[lane] += in[lane] * weight;
    in += stride;
  }
  for (int64_t lane = 0; lane < lanes; ++lane)
    out[lane] = static_cast<uint8_t>(std::min(std::max(sums[lane] >> kWeightBits, 0), 255));
}

// in: [any, length]; out: [taps, length].
ALSO_FOR_AVX2 void blend_lines(const uint8_t* in, int64_t length, const std::vector<Taps>& all, uint8_t* out) {
  for (const Taps& taps : all) {
    const uint8_t* first = in + (taps.first * length);
    int64_t done = 0;
    for (; done + kLanes <= length; done += kLanes) blend_lanes(first + done, length, taps.weights, kLanes, out + done);
    if (done < length) blend_lanes(first + done, length, taps.weights, length - done, out + done);
    out += length;
  }
}

Picture with_height(const Picture& picture, int64_t height, Resampling resampling) {
  Picture out = Picture::blank({picture.size.width, height});
  blend_lines(picture.rgb.data(), 3 * out.size.width, axis_taps(picture.size.height, height, resampling),
              out.rgb.data());
  return out;
}

void copy_pixels(const uint8_t* in, int64_t in_step, uint8_t* out, int64_t out_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + (i * out_step), in + (i * in_step), 3);
}

// Each strip of rows is transposed, so that the sums run over adjacent bytes.
Picture with_width(const Picture& picture, int64_t width, Resampling resampling) {
  const std::vector<Taps> taps = axis_taps(picture.size.width, width, resampling);
  Picture out = Picture::blank({width, picture.size.height});
  std::vector<uint8_t> before(picture.size.width * kLanes);
  std::vector<uint8_t> after(width * kLanes);
  for (int64_t top = 0; top < out.size.height; top += kStripRows) {
    const int64_t rows = std::min(kStripRows, out.size.height - top);
    for (int64_t y = 0; y < rows; ++y)
      copy_pixels(picture.at(0, top + y), 3, &before[3 * y], kLanes, picture.size.width);
    blend_lines(before.data(), kLanes, taps, after.data());
    for (int64_t y = 0; y < rows; ++y) copy_pixels(&after[3 * y], kLanes, out.at(0, top + y), 3, width);
  }
  return out;
}

}  // namespace

Picture resized(const Picture& picture, PictureSize size, Resampling resampling) {
  const int64_t lost_columns = picture.size.width - size.width;
  const int64_t lost_rows = picture.size.height - size.height;
  if (lost_rows == 0) return lost_columns == 0 ? picture : with_width(picture, size.width, resampling);
  if (lost_columns == 0) return with_height(picture, size.height, resampling);
  // The order of the passes shows in the rounding. This is Pillow 13's choice.
  if (lost_rows > 0 && lost_rows > 2 * lost_columns)
    return with_width(with_height(picture, size.height, resampling), size.width, resampling);
  return with_height(with_width(picture, size.width, resampling), size.height, resampling);
}

}  // namespace finetune
