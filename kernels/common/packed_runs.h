#pragma once

#include "kernels/packed.h"

#ifdef __CUDACC__
#define FINETUNE_INLINE __device__ __forceinline__
#else
#define FINETUNE_INLINE [[gnu::always_inline]] inline
#endif

// The layout of every packed format, for the GPU's kernels and the CPU's alike. A run of 16 weights becomes 16 bytes
// and their affine map, by shifts and masks on four words at once. The order of the arithmetic is that of each format's
// own library, so float32 results are equal to the bit.
namespace finetune::kernels {

// Gives each of the stream's 16 codes a byte: four codes to a word, then two to a half, then one to a byte.
template <typename Codes>
FINETUNE_INLINE Codes spread_by_shifts(uint64_t stream, unsigned bits) {
  const Codes fours{static_cast<uint32_t>(stream), static_cast<uint32_t>(stream >> (4 * bits)),
                    static_cast<uint32_t>(stream >> (8 * bits)), static_cast<uint32_t>(stream >> (12 * bits))};
  const uint32_t two = (1U << (2 * bits)) - 1;
  const Codes twos = (fours & two) | (((fours >> (2 * bits)) & two) << 16U);
  const uint32_t one = ((1U << bits) - 1) * 0x00010001U;
  return (twos & one) | (((twos >> bits) & one) << 8U);
}

// `Device` supplies:
//   Codes                  four 32-bit words, with the bitwise operators of a vector
//   load(address)          16 bytes, of any alignment
//   read<T>(address)       one number. On a GPU the address is aligned
//   look_up(table, codes)  each byte of `codes`, which is below 16, picks a byte of the table
//   spread(stream, bits)   as spread_by_shifts
//   from_bits(word)        a float
//   from_half(bits)        a float16, as a float
template <typename Device>
class PackedRuns {
 public:
  using Codes = Device::Codes;

  // weight = (byte - zero) * scale - minimum. In E4M3, the byte's value takes the place of (byte - zero).
  struct Run {
    Codes codes;
    float scale;
    float zero = 0;
    float minimum = 0;
  };

  // `column` is a multiple of kPackedRun. Where groups are scattered, each column needs of_column() too.
  FINETUNE_INLINE static Run read(const PackedWeight& weight, int row, int column) {
    const uint8_t* codes = weight.codes + (static_cast<int64_t>(row) * weight.row_bytes);
    const PackedFormat& format = weight.format;
    if (format.in_blocks())
      return of_blocks(format.packing, codes, (format.indexed ? index_at(weight, column) : column) / kPackedRun);
    Run run = of_group(weight, row, column / format.group_columns);
    run.codes = of_stream(format.packing, format.bits, codes, column);
    return run;
  }

  // The next two, and of_blocks(), are the parts of read(), for a loop that can do less for each run.
  FINETUNE_INLINE static Run of_group(const PackedWeight& weight, int row, int group) {
    const int64_t at = first_group(weight, row) + group;
    const float scale = scale_at(weight, at);
    if (weight.format.packing == Packing::E2M1) return {Codes{}, scale / 2, kTableZero};
    return {Codes{}, scale, zero_at(weight, at)};
  }

  FINETUNE_INLINE static Codes of_stream(Packing packing, int bits, const uint8_t* row, unsigned column) {
    const uint8_t* codes = row + (column / 8 * bits);
    if (bits == 8) return Device::load(codes);
    const Codes bytes = Device::spread(stream_at(codes, bits), bits);
    return packing == Packing::E2M1 ? doubled_e2m1(bytes) : bytes;
  }

  // Run `run` of a row. A block of 32 has its first run in the low nibbles, and its second in the high ones.
  FINETUNE_INLINE static Run of_blocks(Packing packing, const uint8_t* row, unsigned run) {
    const unsigned half = run % 2;
    const auto small = [&](unsigned bytes) { return row + (run / 2 * bytes); };
    const auto large = [&](unsigned bytes) { return row + (run / 16 * bytes); };
    switch (packing) {
      case Packing::Q4_0:
        return {field(small(18) + 2, 4, half), half_at(small(18)), 8};
      case Packing::Q4_1:
        return {field(small(20) + 4, 4, half), half_at(small(20)), 0, -half_at(small(20) + 2)};
      case Packing::Q5_0:
        return {five_bits(small(22) + 2, half), half_at(small(22)), 16};
      case Packing::Q5_1:
        return {five_bits(small(24) + 4, half), half_at(small(24)), 0, -half_at(small(24) + 2)};
      case Packing::Q8_0:
        return {Device::load(small(34) + 2 + (16 * half)) ^ (0x80U * kEachByte), half_at(small(34)), kTableZero};
      case Packing::Iq4Nl:
        return {non_linear(field(small(18) + 2, 4, half)), half_at(small(18)), kTableZero};
      case Packing::Mxfp4:
        return {doubled_e2m1(field(small(17) + 1, 4, half)), from_e8m0(*small(17)) / 2, kTableZero};
      case Packing::Q2K:
        return of_q2_k(large(84), run % 16);
      case Packing::Q3K:
        return of_q3_k(large(110), run % 16);
      case Packing::Q4K:
        return with_k_scales(large(144), run % 16, k_nibbles(large(144) + 16, run % 16));
      case Packing::Q5K:
        return with_k_scales(
            large(176), run % 16,
            k_nibbles(large(176) + 48, run % 16) | (field(large(176) + 16 + (16 * half), 1, run % 16 / 2) << 4U));
      case Packing::Q6K:
        return of_q6_k(large(210), run % 16);
      default:
        return of_iq4_xs(large(136), run % 16);
    }
  }

  FINETUNE_INLINE static bool is_scattered(const PackedWeight& weight) {
    return weight.format.indexed && !weight.format.in_blocks();
  }

  // The scale and zero of one column, where groups are scattered. Such scales are held in float32, so that this
  // function, which runs for every weight, need not ask for their type.
  FINETUNE_INLINE static Run of_column(const PackedWeight& weight, int row, int column) {
    const int64_t at = first_group(weight, row) + index_at(weight, column);
    return {Codes{}, Device::template read<float>(weight.scales + (4 * at)), zero_at(weight, at)};
  }

  // E4M3's bits lie within a float16's, where they stand for a 256th of their value. All ones is NaN.
  FINETUNE_INLINE static float from_e4m3(uint32_t byte) {
    const uint32_t magnitude = byte & 0x7FU;
    return 256 * Device::from_half(((byte & 0x80U) << 8U) | (magnitude == 0x7FU ? 0x7E00U : magnitude << 7U));
  }

 private:
  static constexpr uint32_t kEachByte = 0x01010101U;
  static constexpr float kTableZero = 128;  // tables and signed codes hold their values plus this

  FINETUNE_INLINE static int index_at(const PackedWeight& weight, int column) {
    return Device::template read<int32_t>(weight.index + (4 * static_cast<int64_t>(column)));
  }

  FINETUNE_INLINE static int first_group(const PackedWeight& weight, int row) {
    return (weight.format.group_rows == 1 ? row : row / weight.format.group_rows) * weight.groups;
  }

  FINETUNE_INLINE static float zero_at(const PackedWeight& weight, int64_t group) {
    return static_cast<float>(weight.format.zero + (weight.format.has_zeros ? weight.zeros[group] : 0));
  }

  FINETUNE_INLINE static float half_at(const uint8_t* address) {
    return Device::from_half(Device::template read<uint16_t>(address));
  }

  FINETUNE_INLINE static float from_e8m0(uint32_t byte) {
    return Device::from_bits(byte > 0 ? byte << 23U : 1U << 22U);
  }

  FINETUNE_INLINE static float scale_at(const PackedWeight& weight, int64_t at) {
    switch (weight.format.scale_type) {
      case ScaleType::Float32:
        return Device::template read<float>(weight.scales + (4 * at));
      case ScaleType::Float16:
        return half_at(weight.scales + (2 * at));
      case ScaleType::BFloat16:
        return Device::from_bits(uint32_t{Device::template read<uint16_t>(weight.scales + (2 * at))} << 16U);
      case ScaleType::E4M3:
        return from_e4m3(weight.scales[at]) / Device::template read<float>(weight.divisor);
      default:
        return from_e8m0(weight.scales[at]);
    }
  }

  // 16 codes of up to 4 bits.
  FINETUNE_INLINE static uint64_t stream_at(const uint8_t* address, int bits) {
    if (bits == 4) return Device::template read<uint64_t>(address);
    uint64_t stream = 0;
    for (int i = 0; i < bits; ++i) stream |= uint64_t{Device::template read<uint16_t>(address + (2 * i))} << (16 * i);
    return stream;
  }

  // Field number `which`, of that many bits, from each of 16 bytes.
  FINETUNE_INLINE static Codes field(const uint8_t* address, unsigned bits, unsigned which) {
    return (Device::load(address) >> (bits * which)) & (((1U << bits) - 1) * kEachByte);
  }

  // 0, 1, 2, 3, 4, 6, 8, 12, and then their negatives.
  FINETUNE_INLINE static Codes doubled_e2m1(Codes codes) {
    return Device::look_up(Codes{0x83828180U, 0x8C888684U, 0x7D7E7F80U, 0x74787A7CU}, codes);
  }

  // -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.
  FINETUNE_INLINE static Codes non_linear(Codes codes) {
    return Device::look_up(Codes{0x3F2D1801U, 0x766A5D4FU, 0xA6998D81U, 0xF1D9C5B5U}, codes);
  }

  // Q5_0 and Q5_1: 32 high bits, and then the nibbles.
  FINETUNE_INLINE static Codes five_bits(const uint8_t* address, unsigned half) {
    return field(address + 4, 4, half) | (Device::spread(stream_at(address + (2 * half), 1), 1) << 4U);
  }

  // The rest are for blocks of 256 weights, and `run` is below 16. In these two, 32 bytes hold 128 or 64 weights.
  FINETUNE_INLINE static Codes k_pairs(const uint8_t* codes, unsigned run) {
    return field(codes + (run / 8 * 32) + (run % 2 * 16), 2, run % 8 / 2);
  }
  FINETUNE_INLINE static Codes k_nibbles(const uint8_t* codes, unsigned run) {
    return field(codes + (run / 4 * 32) + (run % 2 * 16), 4, run % 4 / 2);
  }

  // 16 bytes with a run's 4-bit scale and minimum each; 64 of codes; the block's scale and its minimum.
  FINETUNE_INLINE static Run of_q2_k(const uint8_t* block, unsigned run) {
    return {k_pairs(block + 16, run), half_at(block + 80) * static_cast<float>(block[run] % 16), 0,
            half_at(block + 82) * static_cast<float>(block[run] >> 4U)};
  }

  // 32 bytes of high bits; 64 of low pairs; 8 with the runs' scales' low nibbles, and 4 with their high pairs; the
  // scale.
  FINETUNE_INLINE static Run of_q3_k(const uint8_t* block, unsigned run) {
    const int low = (block[96 + (run % 8)] >> (run / 8 * 4)) & 15;
    const int high = (block[104 + (run % 4)] >> (run / 4 * 2)) & 3;
    return {k_pairs(block + 32, run) | (field(block + (run % 2 * 16), 1, run / 2) << 2U),
            half_at(block + 108) * static_cast<float>(low + (16 * high) - 32), 4};
  }

  // Q4_K and Q5_K start with the scale, the minimum, and 12 bytes with a 6-bit scale and minimum for every 32 weights.
  // The last four of each have their high pairs in the bytes of the first four.
  FINETUNE_INLINE static Run with_k_scales(const uint8_t* block, unsigned run, Codes codes) {
    const uint8_t* own = block + 4 + (run / 2 % 4);
    const bool early = run < 8;
    const int scale = early ? own[0] % 64 : (own[8] % 16) + (own[0] / 64 * 16);
    const int minimum = early ? own[4] % 64 : (own[8] / 16) + (own[4] / 64 * 16);
    return {codes, half_at(block) * static_cast<float>(scale), 0, half_at(block + 2) * static_cast<float>(minimum)};
  }

  // 128 bytes of low nibbles, of which 64 hold 128 weights; 64 of high pairs; each run's int8 scale; the scale.
  FINETUNE_INLINE static Run of_q6_k(const uint8_t* block, unsigned run) {
    const Codes low = field(block + (run / 8 * 64) + (run % 4 * 16), 4, run % 8 / 4);
    return {low | (k_pairs(block + 128, run) << 4U),
            half_at(block + 208) * static_cast<float>(static_cast<int8_t>(block[192 + run])), 32};
  }

  // The scale; for every 32 weights a 6-bit scale, as 2 bytes of high pairs and 4 of low nibbles; then IQ4_NL's codes.
  FINETUNE_INLINE static Run of_iq4_xs(const uint8_t* block, unsigned run) {
    const int low = (block[4 + (run / 4)] >> (run / 2 % 2 * 4)) & 15;
    const int high = (block[2 + (run / 8)] >> (run / 2 % 4 * 2)) & 3;
    return {non_linear(field(block + 8 + (run / 2 * 16), 4, run % 2)),
            half_at(block) * static_cast<float>(low + (16 * high) - 32), kTableZero};
  }
};

}  // namespace finetune::kernels
