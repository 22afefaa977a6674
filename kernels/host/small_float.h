#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace finetune::kernels::host {

// A binary floating-point format, rounded to nearest even. A saturating format has no infinities, and one NaN.
template <typename Bits, int Mantissa, bool Saturates>
class SmallFloat {
 public:
  SmallFloat() = default;

  explicit SmallFloat(float value) {
    if (kIsHalfOfFloat && !std::isnan(value)) {
      const auto bits = std::bit_cast<uint32_t>(value);
      bits_ = static_cast<Bits>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
      return;
    }
    int code = std::isnan(value) ? kNan : kOverflow;
    if (std::isfinite(value)) {
      const int exponent =
          std::max(static_cast<int>(std::bit_cast<uint32_t>(value) >> 23U & 255U) - 127, kLeastExponent);
      const double steps = std::fabs(value) * power_of_two(Mantissa - exponent);
      const auto rounded = static_cast<int>((steps + 0x1p52) - 0x1p52);  // the sum has no bits for a fraction
      code = std::min(((exponent - kLeastExponent) * kImplicitOne) + rounded, kOverflow);
    }
    bits_ = static_cast<Bits>(code + (std::signbit(value) ? kSign : 0));
  }

  explicit operator float() const {
    if (kIsHalfOfFloat) return std::bit_cast<float>(uint32_t{bits_} << 16U);
    const int code = bits_ % kSign;
    const int binade = std::max(code / kImplicitOne, 1) - 1;
    auto magnitude =
        static_cast<float>((code - (binade * kImplicitOne)) * power_of_two(binade + kLeastExponent - Mantissa));
    if (code > kOverflow) magnitude = NAN;
    if (code == kOverflow && !Saturates) magnitude = INFINITY;
    return bits_ >= kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr bool kIsHalfOfFloat = sizeof(Bits) == 2 && Mantissa == 7;  // bfloat16, which has a short cut
  static constexpr int kSign = 1 << ((8 * sizeof(Bits)) - 1);
  static constexpr int kImplicitOne = 1 << Mantissa;
  static constexpr int kLeastExponent = 2 - (kSign / kImplicitOne / 2);
  static constexpr int kNan = kSign - 1;
  static constexpr int kOverflow = Saturates ? kNan - 1 : kSign - kImplicitOne;

  static double power_of_two(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52U);
  }

  Bits bits_;
};

}  // namespace finetune::kernels::host
