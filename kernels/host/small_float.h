#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace finetune::kernels::host {

// A binary floating-point format, rounded to nearest even. A saturating one has no infinities, and one NaN.
template <typename Bits, int Mantissa, bool Saturates>
class SmallFloat {
 public:
  SmallFloat() = default;

  explicit SmallFloat(float value) {
    const double magnitude = std::fabs(value);
    int code = std::isnan(value) ? kNan : kOverflow;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(magnitude), kLeastExponent);
      const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, Mantissa - exponent)));
      code = std::min(((exponent - kLeastExponent) * kImplicitOne) + steps, kOverflow);
    }
    bits_ = static_cast<Bits>(code + (std::signbit(value) ? kSign : 0));
  }

  explicit operator float() const {
    const int code = bits_ % kSign;
    const int binade = std::max(code / kImplicitOne, 1) - 1;
    float magnitude =
        std::ldexp(static_cast<float>(code - (binade * kImplicitOne)), binade + kLeastExponent - Mantissa);
    if (code > kOverflow) magnitude = NAN;
    if (code == kOverflow && !Saturates) magnitude = INFINITY;
    return bits_ >= kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr int kSign = 1 << ((8 * sizeof(Bits)) - 1);
  static constexpr int kImplicitOne = 1 << Mantissa;
  static constexpr int kLeastExponent = 2 - (kSign / kImplicitOne / 2);
  static constexpr int kNan = kSign - 1;
  static constexpr int kOverflow = Saturates ? kNan - 1 : kSign - kImplicitOne;

  Bits bits_;
};

}  // namespace finetune::kernels::host
