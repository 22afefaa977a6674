#include "kernels/common/strip_lora.cuh"

// Each block has a strip, and each multiprocessor runs one block. So few enough strips are active that a second sweep
// finds its rows in the L2 cache. norm.cu and rope.cu compute the same functions without LoRA.
namespace finetune::kernels {
namespace {

constexpr int kEarlyGroups = 3;  // one each for q, k and v

template <typename First, typename Second>
struct Both {
  First first;
  Second second;
};

template <typename First, typename Second>
__device__ Both<First, Second> both(const First& first, const Second& second) {
  return {first, second};
}

// The factors of a tile, and of the tile `apart` columns later.
template <typename Side>
__device__ auto fetch_two(const Side& side, const StripTile& tile, int apart) {
  return both(side.fetch(tile), side.fetch(tile.shifted(apart)));
}

template <typename T, bool Backward>
__global__ void __launch_bounds__(kStripThreads, 1) fused_finish_kernel(Unfinished in, Matrix residual) {
  const Strip<T> strip(in.values.rows);
  const StripReader<T, Backward ? Factor::A : Factor::B> reader(strip, in);
  const auto read = [&](const StripTile& tile) {
    return Reads<T, 2>{strip.read_last(in.values, tile.column),
                       residual.data != nullptr ? strip.read_last(residual, tile.column) : TileBits<T>{}};
  };
  const auto fetch = [&](const StripTile& tile) { return reader.fetch(tile); };
  strip.sweep(in.values.columns, read, fetch, [&](const StripTile& tile, const Reads<T, 2>& bits, const auto& factors) {
    TileValues values = reader.finish(tile, bits[0], factors);
    const TileValues added = strip.floats(bits[1]);
    for_elements([&](int half, int i) { values[half][i] += added[half][i]; });
    strip.write(in.values, tile, strip.round(tile, values));
  });
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rms_norm_kernel(Matrix x, Unfinished branch, Norm norm, Matrix sum, FusedResult out) {
  const Strip<T> strip(x.rows);
  const bool adds = branch.values.data != nullptr;
  const bool keeps = sum.data != nullptr;
  const StripReader<T, Factor::B> reader(strip, branch);
  StripWriter<T, Factor::A, kEarlyGroups> writer(strip, out);
  TwoRows<float> squares = {};
  const auto read_terms = [&](const StripTile& tile) {
    return Reads<T, 2>{keeps ? strip.read_last(x, tile.column) : strip.read(x, tile.column),
                       adds ? strip.read_last(branch.values, tile.column) : TileBits<T>{}};
  };
  const auto fetch_b = [&](const StripTile& tile) { return reader.fetch(tile); };
  strip.sweep(x.columns, read_terms, fetch_b, [&](const StripTile& tile, const Reads<T, 2>& bits, const auto& b) {
    TileValues values = strip.floats(bits[0]);
    const TileValues added = reader.finish(tile, bits[1], b);
    for_elements([&](int half, int i) { values[half][i] += added[half][i]; });
    const auto rounded = strip.round(tile, values);  // so that normalising `sum` again gives the same result
    strip.write(sum, tile, rounded);
    values = strip.floats(rounded);
    for_elements([&](int half, int i) { squares[half] += values[half][i] * values[half][i]; });
  });
  TwoRows<float> inverse_rms = strip.sum_rows(squares);
  for (float& value : inverse_rms.rows) value = rsqrtf((value / static_cast<float>(norm.width)) + norm.eps);

  const Matrix source = keeps ? sum : x;
  const auto read_sum = [&](const StripTile& tile) { return strip.read_last(source, tile.column); };
  const auto fetch = [&](const StripTile& tile) {
    return both(load<kPack>(norm.weight + tile.column), writer.fetch(tile));
  };
  strip.sweep(x.columns, read_sum, fetch, [&](const StripTile& tile, const TileBits<T>& bits, const auto& fetched) {
    const Floats<kPack>& weight = fetched.first;
    TileValues values = strip.floats(bits);
    for_elements([&](int half, int i) { values[half][i] = values[half][i] * inverse_rms[half] * weight[i]; });
    writer.write(tile, strip.round(tile, values), fetched.second);
  });
  writer.finish();
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rms_norm_backward_kernel(Unfinished dy, Matrix x, Norm norm, FusedResult dx) {
  const Strip<T> strip(x.rows);
  const StripReader<T, Factor::A, kEarlyGroups> reader(strip, dy);
  const auto weight_and = [&](const auto& side) {
    return [&](const StripTile& tile) { return both(load<kPack>(norm.weight + tile.column), side.fetch(tile)); };
  };
  TwoRows<float> squares = {};
  TwoRows<float> dots = {};
  const auto read_two = [&](const StripTile& tile) {
    return Reads<T, 2>{strip.read(dy.values, tile.column), strip.read(x, tile.column)};
  };
  const auto add_sums = [&](const StripTile& tile, const Reads<T, 2>& bits, const auto& fetched) {
    const Floats<kPack>& weight = fetched.first;
    const TileValues gradient = strip.floats(reader.finish_in_place(tile, bits[0], fetched.second));
    if (!tile.exists) return;
    const TileValues input = strip.floats(bits[1]);
    for_elements([&](int half, int i) {
      squares[half] += input[half][i] * input[half][i];
      dots[half] += gradient[half][i] * weight[i] * input[half][i];
    });
  };
  strip.sweep(x.columns, read_two, weight_and(reader), add_sums);
  const auto width = static_cast<float>(norm.width);
  TwoRows<float> inverse_rms = strip.sum_rows(squares);
  TwoRows<float> projection = strip.sum_rows(dots);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    inverse_rms[half] = rsqrtf((inverse_rms[half] / width) + norm.eps);
    projection[half] = projection[half] / width * inverse_rms[half] * inverse_rms[half];
  }

  StripWriter<T, Factor::B> writer(strip, dx);
  const auto read_three = [&](const StripTile& tile) {
    return Reads<T, 3>{strip.read_last(dy.values, tile.column), strip.read_last(x, tile.column),
                       strip.read_last(dx.values, tile.column)};
  };
  const auto add_gradient = [&](const StripTile& tile, const Reads<T, 3>& bits, const auto& fetched) {
    const Floats<kPack>& weight = fetched.first;
    const TileValues gradient = strip.floats(bits[0]);
    const TileValues input = strip.floats(bits[1]);
    TileValues result = strip.floats(bits[2]);
    for_elements([&](int half, int i) {
      result[half][i] += inverse_rms[half] * ((gradient[half][i] * weight[i]) - (input[half][i] * projection[half]));
    });
    writer.write(tile, strip.round(tile, result), fetched.second);
  };
  strip.sweep(x.columns, read_three, weight_and(writer), add_gradient);
  writer.finish();
}

// Sweeps the first half of every head, including v's, and takes each tile together with the tile it is rotated with.
// read(column) gives a tile's bits; value(tile, bits, factors) its values; and write(tile, bits, factors) stores the
// result. The factors are those of `side`, a reader or a writer.
template <Reading When, typename T, typename Side, typename Read, typename Value, typename Write>
__device__ void turn_heads(const Strip<T>& strip, const Rotation& rotation, int64_t columns, const Side& side,
                           Read read, Value value, Write write) {
  const auto pairs = static_cast<int>(rotation.pairs);
  const float sign = rotation.inverse ? -1 : 1;
  const auto column_of = [&](int pack) { return (pack * kPack) + (pack * kPack / pairs * pairs); };
  const auto read_both = [&](const StripTile& tile) {
    return Reads<T, 2>{read(tile.column), read(tile.column + pairs)};
  };
  const auto fetch = [&](const StripTile& tile) { return fetch_two(side, tile, pairs); };
  const auto turn = [&](const StripTile& tile, const Reads<T, 2>& bits, const auto& factors) {
    TileValues low = value(tile, bits[0], factors.first);
    TileValues high = value(tile.shifted(pairs), bits[1], factors.second);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tile.column >= rotation.heads * rotation.head_size) break;
      const int64_t angle = (strip.token(half) * pairs) + (tile.column % pairs);  // which the L1 cache holds
      const Floats<kPack> cos = load<kPack>(rotation.cos + angle);
      const Floats<kPack> sin = load<kPack>(rotation.sin + angle);
      for (int i = 0; i < kPack; ++i) {
        const float turned_low = (low[half][i] * cos[i]) - (sign * high[half][i] * sin[i]);
        high[half][i] = (high[half][i] * cos[i]) + (sign * low[half][i] * sin[i]);
        low[half][i] = turned_low;
      }
    }
    write(tile, strip.round(tile, low), factors.first);
    write(tile.shifted(pairs), strip.round(tile, high), factors.second);
  };
  strip.template sweep<When>(static_cast<int>(columns / 2 / kPack), column_of, read_both, fetch, turn);
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1) fused_rope_kernel(Unfinished qkv, Rotation rotation, Matrix out) {
  const Strip<T> strip(out.rows);
  const StripReader<T, Factor::B> reader(strip, qkv);
  turn_heads<Reading::Ahead>(
      strip, rotation, out.columns, reader, [&](int column) { return strip.read_last(qkv.values, column); },
      [&](const StripTile& tile, const auto& bits, const auto& b) { return reader.finish(tile, bits, b); },
      [&](const StripTile& tile, const auto& bits, const auto& /*b*/) { strip.write(out, tile, bits); });
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rope_backward_kernel(Matrix dq, Matrix dk, Matrix dv, Rotation rotation, FusedResult d_qkv) {
  const Strip<T> strip(dq.rows);
  StripWriter<T, Factor::B> writer(strip, d_qkv);
  const auto first_k = static_cast<int>(dq.columns);
  const auto first_v = static_cast<int>(dq.columns + dk.columns);
  const auto read = [&](int column) {
    if (column < first_k) return strip.read_last(dq, column);
    return column < first_v ? strip.read_last(dk, column - first_k) : strip.read_last(dv, column - first_v);
  };
  turn_heads<Reading::InTurn>(
      strip, rotation, d_qkv.values.columns, writer, read,
      [&](const StripTile& /*tile*/, const auto& bits, const auto& /*b*/) { return strip.floats(bits); },
      [&](const StripTile& tile, const auto& bits, const auto& b) { writer.write(tile, bits, b); });
  writer.finish();
}

template <auto Kernel, typename... Arguments>
void launch_on_strips(const Matrix& result, Stream stream, Arguments... arguments) {
  launch<Kernel>({ceil_div(result.rows, kStripRows)}, kStripThreads, stream, arguments...);
}

}  // namespace

void fused::finish(const Unfinished& in, bool backward, const Matrix& residual, Stream stream) {
  dispatch_16_bit(in.values.dtype, [&]<typename T>() {
    if (backward) return launch_on_strips<fused_finish_kernel<T, true>>(in.values, stream, in, residual);
    launch_on_strips<fused_finish_kernel<T, false>>(in.values, stream, in, residual);
  });
}

void fused::add_rms_norm(const Matrix& x, const Unfinished& branch, const Norm& norm, const Matrix& sum,
                         const FusedResult& out, Stream stream) {
  dispatch_16_bit(
      x.dtype, [&]<typename T>() { launch_on_strips<fused_rms_norm_kernel<T>>(x, stream, x, branch, norm, sum, out); });
}

void fused::rms_norm_backward(const Unfinished& dy, const Matrix& x, const Norm& norm, const FusedResult& dx,
                              Stream stream) {
  dispatch_16_bit(
      x.dtype, [&]<typename T>() { launch_on_strips<fused_rms_norm_backward_kernel<T>>(x, stream, dy, x, norm, dx); });
}

void fused::rope(const Unfinished& qkv, const Rotation& rotation, const Matrix& out, Stream stream) {
  dispatch_16_bit(out.dtype,
                  [&]<typename T>() { launch_on_strips<fused_rope_kernel<T>>(out, stream, qkv, rotation, out); });
}

void fused::rope_backward(const Matrix& dq, const Matrix& dk, const Matrix& dv, const Rotation& rotation,
                          const FusedResult& d_qkv, Stream stream) {
  dispatch_16_bit(dq.dtype, [&]<typename T>() {
    launch_on_strips<fused_rope_backward_kernel<T>>(dq, stream, dq, dk, dv, rotation, d_qkv);
  });
}

}  // namespace finetune::kernels
