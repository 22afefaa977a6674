#pragma once

#include "kernels/common/codes.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/common/unpack.cuh"
#include "kernels/eight_bit.h"
#include "kernels/grouped_matmul.h"

// A *run* is a few consecutive packs of an expert's matrix, on their way into shared memory. Each format has two steps,
// so that the tensor cores can work while memory answers: read() only starts the loads, and write() turns what they
// brought into packs of T, at the addresses to(pack). A run that was never read has finite values.
namespace finetune::kernels {

constexpr int kRun = 2 * kPack;

// Where a run starts: `index` counts values within a part, and `count` is how many are left in the row.
struct RunPlace {
  int part;
  uint32_t index;
  int count;
};

// What one expert's quantised weights are looked up in, in shared memory.
struct ExpertTables {
  float code_values[16];          // for AnyRun
  float levels[2][kScaleLevels];  // by part, like the offsets. Without double quantisation, 1 and 0
  float offsets[2];
  PackedWeight packed[2];

  // All the block's threads call this function, and a barrier must follow.
  __device__ void fill(const GroupedMatmul& matmul, int expert) {
    const ExpertMatrices& all = matmul.weights;
    if (all.format == ExpertMatrices::Format::Packed && threadIdx.x == 0) {
#pragma unroll
      for (int part = 0; part < 2; ++part) packed[part] = matmul.packed[part].moved(all.stride * all.parts * expert);
    }
    if (all.format != ExpertMatrices::Format::FourBit) return;
    if (threadIdx.x == 0) {
#pragma unroll
      for (int code = 0; code < 16; ++code) code_values[code] = matmul.codebook.values[code];
    }
    const auto thread = static_cast<int>(threadIdx.x);
    const bool twice = all.scales.quantised != nullptr;
    for (int part = 0; part < all.parts; ++part) {
      const BlockScales scales = twice ? all.scales_of_part((expert * all.parts) + part) : BlockScales{};
      for (int level = thread; level < kScaleLevels; level += static_cast<int>(blockDim.x))
        levels[part][level] = twice ? scales.levels[level] : 1;
      if (thread == 0) offsets[part] = twice ? *scales.offset : 0;
    }
  }
};

// What a run needs besides its own loads.
struct RunSource {
  const ExpertMatrices& matrices;
  int expert;
  const ExpertTables* tables;
  float scale;
  const Codebook* codebook;

  // An expert's rows run through its one or two parts.
  __device__ RunPlace place_of(int row, int column) const {
    const int second = row >= matrices.rows ? 1 : 0;
    const auto index = (static_cast<uint32_t>(row - (second * matrices.rows)) * matrices.columns) + column;
    return {(expert * matrices.parts) + second, index, matrices.columns - column};
  }

  // Reads nothing beyond the matrix.
  template <typename Run>
  __device__ void read(int row, int column, Run& run) const {
    if (row < matrices.parts * matrices.rows && column < matrices.columns) run.read(*this, place_of(row, column));
  }

  template <typename Stored>
  __device__ const Stored* values_of(int part) const {
    return static_cast<const Stored*>(matrices.of_part(matrices.values, part));
  }
};

// The first `count` values as a pack, and then zeros. The address need not be aligned.
template <typename Stored>
__device__ PackBits<Stored> read_any_pack(const Stored* address, int count) {
  if (is_whole_pack(address, count)) return PackBits<Stored>::at(address);
  return pack_elements(address, count);
}

__device__ inline Floats<kPack> times(Floats<kPack> values, float factor) {
  for (int i = 0; i < kPack; ++i) values[i] *= factor;
  return values;
}

// The next four need rows of whole runs.

template <typename T, int Packs = kRun / kPack>
struct DenseRun {
  PackBits<T> packs[Packs];

  __device__ void read(const RunSource& source, RunPlace place) {
    for (int pack = 0; pack < Packs; ++pack)
      packs[pack] = PackBits<T>::at(source.values_of<T>(place.part) + place.index + (pack * kPack));
  }
  template <typename To>
  __device__ void write(const RunSource& /*source*/, To to) const {
    for (int pack = 0; pack < Packs; ++pack) *reinterpret_cast<PackBits<T>*>(to(pack)) = packs[pack];
  }
};

// The 16 values of one block of codes, scaled and rounded, as a table of their low bytes and one of their high bytes.
// Looking codes up in registers leaves shared memory's bandwidth to the tensor cores.
template <typename T>
class BlockValues {
 public:
  __device__ BlockValues(const Codebook& codebook, float scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = round_to_pair<T>(codebook.values[4 * i] * scale, codebook.values[(4 * i) + 1] * scale);
      const uint32_t second =
          round_to_pair<T>(codebook.values[(4 * i) + 2] * scale, codebook.values[(4 * i) + 3] * scale);
      bytes_[0][i] = pick_bytes(first, second, 0x6420);
      bytes_[1][i] = pick_bytes(first, second, 0x7531);
    }
  }

  // One pick takes four codes, but sees only 8 entries: so a code's top bit chooses between two picks.
  __device__ PackBits<T> look_up(uint32_t codes) const {
    const uint32_t entries = codes & 0x77777777U;
    const uint32_t halves = ((codes >> 1U) & 0x44444444U) | 0x32103210U;
    PackBits<T> pack;
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const auto pick = [&](const uint32_t(&table)[4]) {
        return pick_bytes(pick_bytes(table[0], table[1], entries >> (16 * i)),
                          pick_bytes(table[2], table[3], entries >> (16 * i)), halves >> (16 * i));
      };
      const uint32_t low = pick(bytes_[0]);
      const uint32_t high = pick(bytes_[1]);
      pack.words[2 * i] = pick_bytes(low, high, 0x4051);  // a byte's high nibble comes first
      pack.words[(2 * i) + 1] = pick_bytes(low, high, 0x6273);
    }
    return pack;
  }

 private:
  uint32_t bytes_[2][4];
};

// A quantised scale is looked up in the second step, since that load depends on another.
template <typename T, int Packs = kRun / kPack>
struct FourBitRun {
  Words<Packs> codes;
  float absmax;  // of the block, or of its group
  uint32_t level;
  int own_part;  // among the expert's parts

  __device__ void read(const RunSource& source, RunPlace place) {
    const ExpertMatrices& all = source.matrices;
    const uint32_t block = place.index / kBlockSize;
    const bool twice = all.scales.quantised != nullptr;
    own_part = place.part - (source.expert * all.parts);
    codes = *reinterpret_cast<const Words<Packs>*>(source.values_of<uint8_t>(place.part) + (place.index / 2));
    absmax = all.of_part(twice ? all.scales.group_absmax : all.scales.absmax,
                         place.part)[twice ? block / kScaleGroup : block];
    level = twice ? all.of_part(all.scales.quantised, place.part)[block] : 0;
  }
  template <typename To>
  __device__ void write(const RunSource& source, To to) const {
    const ExpertTables& tables = *source.tables;
    const float scale = __fadd_rn(__fmul_rn(tables.levels[own_part][level], absmax), tables.offsets[own_part]);
    const BlockValues<T> values(*source.codebook, scale);
#pragma unroll
    for (int pack = 0; pack < Packs; ++pack) *reinterpret_cast<PackBits<T>*>(to(pack)) = values.look_up(codes[pack]);
  }
};

template <typename T, int Packs = kRun / kPack>
struct EightBitRun {
  PackBits<int8_t> packs[Packs];
  float absmax;

  __device__ void read(const RunSource& source, RunPlace place) {
    const ExpertMatrices& all = source.matrices;
    for (int pack = 0; pack < Packs; ++pack)
      packs[pack] = PackBits<int8_t>::at(source.values_of<int8_t>(place.part) + place.index + (pack * kPack));
    absmax = all.of_part(all.scales.absmax, place.part)[place.index / all.columns];
  }
  template <typename To>
  __device__ void write(const RunSource& /*source*/, To to) const {
    for (int pack = 0; pack < Packs; ++pack) store(to(pack), times(packs[pack].floats(), absmax / kLargestInt8));
  }
};

// A row of -1 gives zeros.
template <typename T>
__device__ void stage_packed(const PackedWeight& weight, int row, int column, T* first, T* second) {
  UnpackedRun values = {};
  if (row >= 0) unpack(weight, row, column, values);
  store(first, values[0]);
  store(second, values[1]);
}

// The code for all the formats is long, so most kernels share one copy.
template <typename T>
__device__ __attribute__((noinline)) void call_stage_packed(const PackedWeight& weight, int row, int column, T* first,
                                                            T* second) {
  stage_packed(weight, row, column, first, second);
}

// All in the second step, since a format's loads depend on one another. Longer runs are Hopper's, where a call would
// wait for the tensor cores.
template <typename T, int Packs = kRun / kPack>
struct PackedRun {
  RunPlace place;

  __device__ void read(const RunSource& /*source*/, RunPlace start) { place = start; }
  template <typename To>
  __device__ void write(const RunSource& source, To to) const {
    const ExpertMatrices& all = source.matrices;
    const bool was_read = place.count > 0;
    const PackedWeight& weight = source.tables->packed[was_read ? place.part - (source.expert * all.parts) : 0];
    const int row = was_read ? static_cast<int>(place.index / all.columns) : -1;
    const int column = all.columns - place.count;
    if constexpr (Packs * kPack == kPackedRun) {
      call_stage_packed(weight, row, column, to(0), to(1));
    } else {
#pragma unroll 1
      for (int pack = 0; pack < Packs; pack += 2)
        stage_packed(weight, row, column + (pack * kPack), to(pack), to(pack + 1));
    }
  }
};

// LoRA's float32 factor, of any shape.
template <typename T>
struct FactorRun {
  PackBits<float> packs[2];

  __device__ void read(const RunSource& source, RunPlace place) {
    const float* first = source.values_of<float>(place.part) + place.index;
    for (int half = 0; half < 2; ++half)
      packs[half] = read_any_pack(first + (half * kPack), place.count - (half * kPack));
  }
  template <typename To>
  __device__ void write(const RunSource& source, To to) const {
    for (int half = 0; half < 2; ++half) store(to(half), times(packs[half].floats(), source.scale));
  }
};

// Weights of any format and shape, one at a time, and all in the second step.
template <typename T>
struct AnyRun {
  RunPlace place;

  __device__ void read(const RunSource& /*source*/, RunPlace start) { place = start; }
  template <typename To>
  __device__ void write(const RunSource& source, To to) const {
    if (source.matrices.format == ExpertMatrices::Format::Packed) return PackedRun<T>{place}.write(source, to);
#pragma unroll 1
    for (int i = 0; i < kRun; ++i)
      to(i / kPack)[i % kPack] = static_cast<T>(i < place.count ? value_at(source, place.index + i) : 0.0F);
  }

 private:
  __device__ float value_at(const RunSource& source, uint32_t index) const {
    const ExpertMatrices& all = source.matrices;
    const BlockScales scales = all.scales_of_part(place.part);
    if (all.format == ExpertMatrices::Format::Dense) return static_cast<float>(source.values_of<T>(place.part)[index]);
    if (all.format == ExpertMatrices::Format::EightBit)
      return source.values_of<int8_t>(place.part)[index] * (scales.absmax[index / all.columns] / kLargestInt8);
    const uint32_t codes = load_codes<1>(source.values_of<uint8_t>(place.part), index);
    return source.tables->code_values[code_at(codes, 0)] * scale_of(scales, index);
  }
};

}  // namespace finetune::kernels
