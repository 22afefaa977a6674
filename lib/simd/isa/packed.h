#pragma once

#include <array>

#include "kernels/common/packed_runs.h"
#include "simd/isa/matmul.h"

// Dequantising packed weights, and their matmul for a few tokens.
namespace finetune::simd::ISA {

using kernels::kPackedRun;

// The Device of kernels::PackedRuns.
struct OnCpu {
  using Codes = uint32_t __attribute__((vector_size(kPackedRun)));
  using Bytes = std::array<uint8_t, kPackedRun>;

  static Codes load(const uint8_t* address) { return load_bytes<Codes>(address); }
  template <typename T>
  static T read(const uint8_t* address) {
    T value;
    std::memcpy(&value, address, sizeof(value));
    return value;
  }
  static float from_bits(uint32_t word) { return cast<float>(word); }

#ifdef __AVX2__
  static Codes look_up(Codes table, Codes codes) {
    return cast<Codes>(_mm_shuffle_epi8(cast<__m128i>(table), cast<__m128i>(codes)));
  }
  static float from_half(uint32_t bits) { return _cvtsh_ss(bits); }
#else
  static Codes look_up(Codes table, Codes codes) {
    auto bytes = cast<Bytes>(codes);
    for (uint8_t& byte : bytes) byte = cast<Bytes>(table)[byte];
    return cast<Codes>(bytes);
  }
  static float from_half(uint32_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
#endif
};

// As PackedRuns::from_e4m3.
inline Floats from_e4m3(Words bytes) {
  const Words magnitudes = bytes & 0x7FU;
  return 256 *
         from_half(narrow(((bytes & 0x80U) << 8U) | (magnitudes == 0x7FU ? 0x7E00U + Words{} : magnitudes << 7U)));
}

// Dequantises those columns of one row, which are whole runs.
[[gnu::flatten]] inline void dequantise_runs(const kernels::PackedWeight& stored, int64_t row, Range columns,
                                             const Row& out) {
  using Runs = kernels::PackedRuns<OnCpu>;
  const kernels::PackedWeight weight = stored;  // copies, which the stores cannot alias
  const Row to = out;
  for (int first = 0; first < columns.count; first += kPackedRun) {
    const auto column = static_cast<int>(columns.first + first);
    const Runs::Run run = Runs::read(weight, static_cast<int>(row), column);
    for (int i = 0; i < kPackedRun; i += kLanes) {
      const Words bytes = widen(reinterpret_cast<const uint8_t*>(&run.codes) + i);
      const Floats codes = weight.format.packing == kernels::Packing::E4M3
                               ? from_e4m3(bytes)
                               : __builtin_convertvector(cast<Ints>(bytes), Floats);
      Floats zeros = splat(run.zero);
      Floats scales = splat(run.scale);
      for (int lane = 0; Runs::is_scattered(weight) && lane < kLanes; ++lane) {
        const Runs::Run own = Runs::of_column(weight, static_cast<int>(row), column + i + lane);
        zeros[lane] = own.zero;
        scales[lane] = own.scale;
      }
      to.store(((codes - zeros) * scales) - run.minimum, first + i);
    }
  }
}

inline void dequantise_packed(const kernels::PackedWeight& weight, int64_t first_row, const Matrix& out) {
  for_rows(out.rows, out.columns, [&](int64_t row) {
    dequantise_runs(weight, first_row + row, {0, out.columns}, {out, row});
  });
}

// Up to kLanes rows in float32, in the task's workspace, where they stay in the cache for dots().
inline Matrix rows_for_dots(const kernels::PackedWeight& weight, Range rows, int64_t width) {
  const Matrix values = floats_in(workspace(Workspace::OfTask, rows.count * width), rows.count, width, width);
  for (int64_t row = 0; row < rows.count; ++row) dequantise_runs(weight, rows.first + row, {0, width}, {values, row});
  return values;
}

inline void packed_matmul(const Matrix& x, const kernels::PackedWeight& weight, const Matrix& y) {
  float* inputs = workspace(Workspace::Shared, x.rows * x.columns);
  for (int64_t token = 0; token < x.rows; ++token)
    copy_row({x, token}, {inputs + (token * x.columns), DType::Float32}, x.columns);
  for_output_vectors(y.columns, x.rows * x.columns, [&](Range outputs) {
    const Matrix values = rows_for_dots(weight, outputs, x.columns);
    for (int64_t token = 0; token < x.rows; ++token)
      Row(y, token).store(dots(inputs + (token * x.columns), values), outputs.first, outputs.count);
  });
}

}  // namespace finetune::simd::ISA
