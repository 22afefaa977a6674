#pragma once

#include "kernels/common/codes.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/eight_bit.h"
#include "kernels/grouped_matmul.h"

// A *run* is 16 consecutive values of an expert's matrix, on their way into shared memory. Each format has two steps,
// so that the tensor cores can work while memory answers: read() only starts the loads, and write() turns what they
// brought into two packs of T. A run that was never read has finite values.
namespace finetune::kernels {

constexpr int kRun = 2 * kPack;

// Where a run starts: `index` counts values within a part, and `count` is how many are left in the row.
struct RunPlace {
  int part;
  uint32_t index;
  int count;
};

// What a run needs besides its own loads.
struct RunSource {
  const ExpertMatrices& matrices;
  const float* code_values;  // in shared memory
  float scale;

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

// The next three need rows of whole runs.

template <typename T>
struct DenseRun {
  PackBits<T> packs[2];

  __device__ void read(const RunSource& source, RunPlace place) {
    for (int half = 0; half < 2; ++half)
      packs[half] = PackBits<T>::at(source.values_of<T>(place.part) + place.index + (half * kPack));
  }
  __device__ void write(const RunSource& /*source*/, T* to) const {
    for (int half = 0; half < 2; ++half) reinterpret_cast<PackBits<T>*>(to)[half] = packs[half];
  }
};

// A quantised scale is looked up in the second step, since that load depends on another.
template <typename T>
struct FourBitRun {
  Pack<uint32_t, 2> codes;
  float absmax;  // of the block, or of its group
  uint32_t level;
  int part;

  __device__ void read(const RunSource& source, RunPlace place) {
    const ExpertMatrices& all = source.matrices;
    const uint32_t block = place.index / kBlockSize;
    part = place.part;
    codes = *reinterpret_cast<const Pack<uint32_t, 2>*>(source.values_of<uint8_t>(part) + (place.index / 2));
    if (all.scales.quantised == nullptr) {
      absmax = all.of_part(all.scales.absmax, part)[block];
    } else {
      absmax = all.of_part(all.scales.group_absmax, part)[block / kScaleGroup];
      level = all.of_part(all.scales.quantised, part)[block];
    }
  }
  __device__ void write(const RunSource& source, T* to) const {
    const ExpertMatrices& all = source.matrices;
    float scale = absmax;
    if (all.scales.quantised != nullptr) {
      scale = __fadd_rn(__fmul_rn(all.of_part(all.scales.levels, part)[level], absmax),
                        *all.of_part(all.scales.offset, part));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<kPack> values;
      for (int i = 0; i < kPack; ++i) values[i] = source.code_values[code_at(codes[half], i)];
      store(to + (half * kPack), times(values, scale));
    }
  }
};

template <typename T>
struct EightBitRun {
  PackBits<int8_t> packs[2];
  float absmax;

  __device__ void read(const RunSource& source, RunPlace place) {
    const ExpertMatrices& all = source.matrices;
    for (int half = 0; half < 2; ++half)
      packs[half] = PackBits<int8_t>::at(source.values_of<int8_t>(place.part) + place.index + (half * kPack));
    absmax = all.of_part(all.scales.absmax, place.part)[place.index / all.columns];
  }
  __device__ void write(const RunSource& /*source*/, T* to) const {
    for (int half = 0; half < 2; ++half) store(to + (half * kPack), times(packs[half].floats(), absmax / kLargestInt8));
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
  __device__ void write(const RunSource& source, T* to) const {
    for (int half = 0; half < 2; ++half) store(to + (half * kPack), times(packs[half].floats(), source.scale));
  }
};

// Weights of any format and shape, one at a time, and all in the second step.
template <typename T>
struct AnyRun {
  RunPlace place;

  __device__ void read(const RunSource& /*source*/, RunPlace start) { place = start; }
  __device__ void write(const RunSource& source, T* to) const {
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) to[i] = static_cast<T>(i < place.count ? value_at(source, place.index + i) : 0.0F);
  }

 private:
  __device__ float value_at(const RunSource& source, uint32_t index) const {
    const ExpertMatrices& all = source.matrices;
    const BlockScales scales = all.scales_of_part(place.part);
    if (all.format == ExpertMatrices::Format::Dense) return static_cast<float>(source.values_of<T>(place.part)[index]);
    if (all.format == ExpertMatrices::Format::EightBit)
      return source.values_of<int8_t>(place.part)[index] * (scales.absmax[index / all.columns] / kLargestInt8);
    const uint32_t codes = load_codes<1>(source.values_of<uint8_t>(place.part), index);
    return source.code_values[code_at(codes, 0)] * scale_of(scales, index);
  }
};

}  // namespace finetune::kernels
