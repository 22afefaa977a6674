#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/common/tile.cuh"

// Matmuls of up to 64 x 64 x 64 by a block of 8 warps, whose factors are *squares* in shared memory. A square holds
// zeros wherever its matrix has no element. 16-bit types use the tensor cores.
namespace finetune::kernels {

constexpr int kSide = 64;
constexpr int kSquareThreads = 8 * kWarp;

template <typename T>
using Square = Staged<T, kSide, kSide>;
template <typename T>
using SquareShare = Square<T>::template Share<kSquareThreads>;

// The part of a matrix that starts at (row, column), cut off after a square or at the given sizes.
__device__ inline Matrix square_of(const Matrix& matrix, int64_t row, int64_t column, int rows, int columns) {
  return {static_cast<char*>(matrix.data) + (((row * matrix.stride) + column) * size_of(matrix.dtype)), matrix.dtype,
          at_most(rows, kSide), at_most(columns, kSide), matrix.stride};
}

// Only starts the loads.
template <typename T>
__device__ SquareShare<T> read_square(const Matrix& part) {
  SquareShare<T> share;
  share.read(part, 0, 0);
  return share;
}

template <typename T>
__device__ void store_square(Square<T>& square, const Matrix& part) {
#pragma unroll
  for (auto index = static_cast<int>(threadIdx.x); index < kSide * kSide / kPack; index += kSquareThreads) {
    const int row = index / (kSide / kPack);
    const int column = index % (kSide / kPack) * kPack;
    write_pack<T>(part, row, column, load<kPack>(square.at(row, column)));
  }
}

// A square of float32 sums in registers. A warp has 16 rows by 32 columns, laid out as in add_mma.
template <typename T>
class SquareSums {
 public:
  __device__ static int row(int half) { return (warp_in_block() % 4 * kTile) + (half * 8) + quad(); }

  // Adds op(a) op(b), whose sizes are at most those given. Warps beyond the result do nothing.
  template <bool TransposeA, bool TransposeB>
  __device__ void add(Square<T>& a, Square<T>& b, int rows, int columns, int depth) {
    const int first_row = warp_in_block() % 4 * kTile;
    if (first_row >= rows || first_column() >= columns) return;
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll 2
      for (int k = 0; k < at_most(depth, kSide); ++k) {
        for_each([&](int i, int j, float& sum) {
          sum += *(TransposeA ? a.at(k, i) : a.at(i, k)) * *(TransposeB ? b.at(j, k) : b.at(k, j));
        });
      }
    } else {
      // A 16 x 16 tile is four matrices. add_mma takes a's by rows first, and b's by terms first.
      const auto lane = static_cast<int>(threadIdx.x % kWarp);
      const int first_half = lane / 8 % 2 * 8;
      const int second_half = lane / 16 * 8;
#pragma unroll
      for (int k = 0; k < kSide; k += kTile) {
        if (k >= depth) break;
        const Words<4> left =
            load_matrices<TransposeA>(TransposeA ? a.at(k + second_half + (lane % 8), first_row + first_half)
                                                 : a.at(first_row + first_half + (lane % 8), k + second_half));
#pragma unroll
        for (int across = 0; across < 2; ++across) {
          const int column = first_column() + (across * kTile) + second_half;
          const Words<4> right = load_matrices<!TransposeB>(TransposeB ? b.at(column + (lane % 8), k + first_half)
                                                                       : b.at(k + first_half + (lane % 8), column));
          add_mma<T>(sums_[2 * across], left, right[0], right[1]);
          add_mma<T>(sums_[(2 * across) + 1], left, right[2], right[3]);
        }
      }
    }
  }

  // Calls body(row, column, sum) for each of the thread's sums.
  template <typename Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 16; ++i) body(row(i / 2 % 2), column(i / 4) + (i % 2), sums_[i / 4][i % 2 + (i / 2 % 2 * 2)]);
  }

  // Multiplies each row by factor(row).
  template <typename Factor>
  __device__ void scale(Factor factor) {
    const float factors[2] = {factor(row(0)), factor(row(1))};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums_[i / 4][i % 4] *= factors[i % 4 / 2];
  }

  __device__ void operator+=(const SquareSums& other) {
#pragma unroll
    for (int i = 0; i < 16; ++i) sums_[i / 4][i % 4] += other.sums_[i / 4][i % 4];
  }

  __device__ static SquareSums of(Square<T>& square) {
    SquareSums result;
    for_pairs(result, [&](int row, int column, float& first, float& second) {
      const Floats<2> pair = load<2>(square.at(row, column));
      first = pair[0];
      second = pair[1];
    });
    return result;
  }

  __device__ void write(Square<T>& square) const {
    for_pairs(*this, [&](int row, int column, float first, float second) {
      store(square.at(row, column), Floats<2>{first, second});
    });
  }

  // The thread's share of each of its two rows' dot products with the square's.
  __device__ Floats<2> dot_rows(Square<T>& square) const {
    const SquareSums other = of(square);
    Floats<2> dots = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) dots[i % 4 / 2] += sums_[i / 4][i % 4] * other.sums_[i / 4][i % 4];
    return dots;
  }

 private:
  __device__ static int first_column() { return warp_in_block() / 4 * 2 * kTile; }
  __device__ static int column(int across) { return first_column() + (across * 8) + (2 * place_in_quad()); }

  template <typename Self, typename Body>
  __device__ static void for_pairs(Self& self, Body body) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      body(row(i % 2), column(i / 2), self.sums_[i / 2][i % 2 * 2], self.sums_[i / 2][(i % 2 * 2) + 1]);
  }

  float sums_[4][4] = {};
};

}  // namespace finetune::kernels
