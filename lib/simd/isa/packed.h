#pragma once

#include <array>
#include <utility>

#include "kernels/common/packed_runs.h"
#include "simd/isa/dots.h"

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
  static Codes spread(uint64_t stream, unsigned bits) {
    const __m128i bytes = _mm_cvtsi64_si128(static_cast<int64_t>(stream));
    if (bits == 4) return cast<Codes>(_mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4))) & 0x0F0F0F0FU;
    if (bits != 1) return kernels::spread_by_shifts<Codes>(stream, bits);
    const Codes own_bit = look_up(cast<Codes>(bytes), Codes{0, 0, 0x01010101U, 0x01010101U}) &
                          Codes{0x08040201U, 0x80402010U, 0x08040201U, 0x80402010U};
    return cast<Codes>(_mm_min_epu8(cast<__m128i>(own_bit), _mm_set1_epi8(1)));
  }
  static float from_half(uint32_t bits) { return _cvtsh_ss(bits); }
#else
  static Codes look_up(Codes table, Codes codes) {
    auto bytes = cast<Bytes>(codes);
    for (uint8_t& byte : bytes) byte = cast<Bytes>(table)[byte];
    return cast<Codes>(bytes);
  }
  static Codes spread(uint64_t stream, unsigned bits) { return kernels::spread_by_shifts<Codes>(stream, bits); }
  static float from_half(uint32_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
#endif
};

// As PackedRuns::from_e4m3.
inline Floats from_e4m3(Words bytes) {
  const Words magnitudes = bytes & 0x7FU;
  return 256 *
         from_half(narrow(((bytes & 0x80U) << 8U) | (magnitudes == 0x7FU ? 0x7E00U + Words{} : magnitudes << 7U)));
}

using Runs = kernels::PackedRuns<OnCpu>;

// The codes' values, from the run's weight `first` on.
[[gnu::always_inline]] inline Floats values_of(kernels::Packing packing, const Runs::Run& run, int first) {
  const Words bytes = widen(reinterpret_cast<const uint8_t*>(&run.codes) + first);
  return packing == kernels::Packing::E4M3 ? from_e4m3(bytes) : __builtin_convertvector(cast<Ints>(bytes), Floats);
}

// Runs go to a *sink*, with their offsets from the first column that is read. This sink stores their weights.
struct RunWriter {
  float* out;

  [[gnu::always_inline]] void add(kernels::Packing packing, const Runs::Run& run, int64_t offset) const {
    for (int i = 0; i < kPackedRun; i += kLanes)
      store(((values_of(packing, run, i) - run.zero) * run.scale) - run.minimum, out + offset + i);
  }
};

// This sink multiplies by x. Successive vectors add to different sums, since a multiply-add waits for the previous one.
struct RunSums {
  const float* x;
  Pair sums{};

  [[gnu::always_inline]] void add(kernels::Packing packing, const Runs::Run& run, int64_t offset) {
    const Floats shift = splat(-(run.zero * run.scale) - run.minimum);
    for (int i = 0; i < kPackedRun; i += kLanes) {
      const Floats weights = multiply_add(values_of(packing, run, i), splat(run.scale), shift);
      sums = {sums.second, multiply_add(weights, load(x + offset + i), sums.first)};
    }
  }
};

// The next three give a sink some columns of one row. The first two are compiled for each format, so that shifts are
// constants and scales are read once for a block or a group. That is about five times as fast as the third.
// Each works on a copy of the sink, which can stay in registers.

template <typename Sink, size_t Index>
[[gnu::flatten]] void read_blocks(const kernels::PackedWeight& weight, int row, Range columns, Sink& given) {
  Sink sink = given;
  constexpr kernels::BlockFormat kBlock = kernels::kBlockFormats[Index];
  const uint8_t* block =
      weight.codes + (int64_t{row} * weight.row_bytes) + (columns.first / kBlock.weights * kBlock.bytes);
  for (int64_t offset = 0; offset < columns.count; offset += kBlock.weights, block += kBlock.bytes) {
    for (int line = 0; line < kBlock.bytes; line += kCacheLine)
      __builtin_prefetch(block + kPrefetchDistance + line, 0, 3);
#pragma GCC unroll 16
    for (int run = 0; run < kBlock.weights / kPackedRun; ++run)
      sink.add(kBlock.packing, Runs::of_blocks(kBlock.packing, block, run), offset + (int64_t{run} * kPackedRun));
  }
  given = sink;
}

template <typename Sink, kernels::Packing Kind, int Bits>
[[gnu::flatten]] void read_stream(const kernels::PackedWeight& weight, int row, Range columns, Sink& given) {
  Sink sink = given;
  const uint8_t* codes = weight.codes + (int64_t{row} * weight.row_bytes);
  const int size = weight.format.group_columns;
  auto column = static_cast<int>(columns.first);
  for (int group = column / size; column < columns.end(); ++group) {
    Runs::Run run = Runs::of_group(weight, row, group);
    for (const int64_t end = std::min(columns.end(), int64_t{group + 1} * size); column < end; column += kPackedRun) {
      __builtin_prefetch(codes + (column / 8 * Bits) + kPrefetchDistance, 0, 3);
      run.codes = Runs::of_stream(Kind, Bits, codes, column);
      sink.add(Kind, run, column - columns.first);
    }
  }
  given = sink;
}

template <typename Sink>
[[gnu::flatten]] void read_any_runs(const kernels::PackedWeight& weight, int row, Range columns, Sink& given) {
  Sink sink = given;
  for (auto column = static_cast<int>(columns.first); column < columns.end(); column += kPackedRun)
    sink.add(weight.format.packing, Runs::read(weight, row, column), column - columns.first);
  given = sink;
}

template <typename Sink>
using RunReader = void (*)(const kernels::PackedWeight&, int row, Range columns, Sink&);

// Not for scattered groups.
template <typename Sink>
RunReader<Sink> reader_for(const kernels::PackedFormat& format, Range columns) {
  using enum kernels::Packing;
  if (format.packing == E2M1) return read_stream<Sink, E2M1, 4>;
  if (format.packing == E4M3) return read_stream<Sink, E4M3, 8>;
  if (format.packing == Integers && format.bits == 4) return read_stream<Sink, Integers, 4>;
  if (format.packing == Integers) return format.bits == 8 ? read_stream<Sink, Integers, 8> : read_any_runs<Sink>;
  const auto index = static_cast<size_t>(format.packing);
  const int64_t within_block = kernels::kBlockFormats[index].weights - 1;
  if (format.indexed || ((columns.first | columns.count) & within_block) != 0) return read_any_runs<Sink>;
  return [index]<size_t... Each>(std::index_sequence<Each...>) {
    static constexpr RunReader<Sink> kReaders[] = {read_blocks<Sink, Each>...};
    return kReaders[index];
  }
  (std::make_index_sequence<kernels::kBlockFormats.size()>());
}

[[gnu::flatten]] inline void write_scattered(const kernels::PackedWeight& stored, int row, Range columns, float* out) {
  const kernels::PackedWeight weight = stored;  // a copy, which the stores cannot alias
  for (auto column = static_cast<int>(columns.first); column < columns.end(); column += kPackedRun) {
    const auto codes = cast<OnCpu::Bytes>(Runs::read(weight, row, column).codes);
    for (int i = 0; i < kPackedRun; ++i) {
      const Runs::Run own = Runs::of_column(weight, row, column + i);
      *out++ = (static_cast<float>(codes[i]) - own.zero) * own.scale;
    }
  }
}

// Dequantises those columns of one row, which are whole runs. Types other than float32 are converted piece by piece.
inline void dequantise_runs(const kernels::PackedWeight& weight, int64_t row, Range columns, const Row& to) {
  constexpr int64_t kPiece = 1024;
  alignas(kCacheLine) float piece[kPiece];
  const bool converts = to.dtype != DType::Float32;
  for (int64_t done = 0; done < columns.count;) {
    const Range own{columns.first + done, converts ? std::min(kPiece, columns.count - done) : columns.count};
    float* out = converts ? piece : reinterpret_cast<float*>(to.data);
    if (Runs::is_scattered(weight)) {
      write_scattered(weight, static_cast<int>(row), own, out);
    } else {
      RunWriter writer{out};
      reader_for<RunWriter>(weight.format, own)(weight, static_cast<int>(row), own, writer);
    }
    if (converts) copy_row({piece, DType::Float32}, {to.data + (done * size_of(to.dtype)), to.dtype}, own.count);
    done += own.count;
  }
}

inline void dequantise_packed(const kernels::PackedWeight& weight, int64_t first_row, const Matrix& out) {
  for_rows(out.rows, out.columns, [&](int64_t row) {
    dequantise_runs(weight, first_row + row, {0, out.columns}, {out, row});
  });
}

// The products of up to kLanes rows with some tokens. For several tokens the rows are dequantised once, into the task's
// workspace, where they stay in the cache.
class PackedRows {
 public:
  PackedRows(const kernels::PackedWeight& weight, Range rows, int64_t width, int64_t tokens)
      : weight_(weight), rows_(rows), columns_{0, width} {
    if (tokens == 1 && !Runs::is_scattered(weight)) return;
    values_ = floats_in(workspace(Workspace::OfTask, rows.count * width), rows.count, width, width);
    for (int64_t row = 0; row < rows.count; ++row) dequantise_runs(weight, rows.first + row, columns_, {values_, row});
  }

  // Lane i is for row i.
  Floats times(const float* x) const {
    if (values_.data != nullptr) return dots(x, values_);
    const RunReader<RunSums> read = reader_for<RunSums>(weight_.format, columns_);
    Floats totals[kLanes] = {};
    for (int64_t row = 0; row < rows_.count; ++row) {
      RunSums own{x};
      read(weight_, static_cast<int>(rows_.first + row), columns_, own);
      totals[row] = own.sums.first + own.sums.second;
    }
    return sum_each(totals);
  }

 private:
  kernels::PackedWeight weight_;
  Range rows_;
  Range columns_;
  Matrix values_;
};

inline void packed_matmul(const Matrix& x, const kernels::PackedWeight& weight, const Matrix& y) {
  float* inputs = workspace(Workspace::Shared, x.rows * x.columns);
  for (int64_t token = 0; token < x.rows; ++token)
    copy_row({x, token}, {inputs + (token * x.columns), DType::Float32}, x.columns);
  for_output_vectors(y.columns, x.rows * x.columns, [&](Range outputs) {
    const PackedRows rows(weight, outputs, x.columns, x.rows);
    for (int64_t token = 0; token < x.rows; ++token)
      Row(y, token).store(rows.times(inputs + (token * x.columns)), outputs.first, outputs.count);
  });
}

}  // namespace finetune::simd::ISA
