#include "kernels/common/activation.cuh"
#include "kernels/common/strip_lora.cuh"

// Each block has a strip, and each multiprocessor runs one block. So few enough strips are active that a second sweep
// finds its rows in the L2 cache. norm.cu, glu.cu and rope.cu compute the same functions without LoRA.
namespace finetune::kernels {
namespace {

// What a sweep reads for a tile.
template <typename T, int Count>
struct Reads {
  TileBits<T> of_matrix[Count];

  __device__ const TileBits<T>& operator[](int index) const { return of_matrix[index]; }
};

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rms_norm_kernel(Matrix x, Unfinished branch, Norm norm, Matrix sum, FusedResult out) {
  const Strip<T> strip(x.rows);
  const bool adds = branch.values.data != nullptr;
  const bool keeps = sum.data != nullptr;
  TwoRows<float> squares = {};
  const auto read_terms = [&](const StripTile& tile) {
    return Reads<T, 2>{keeps ? strip.read_last(x, tile.column) : strip.read(x, tile.column),
                       adds ? strip.read_last(branch.values, tile.column) : TileBits<T>{}};
  };
  strip.sweep(x.columns, read_terms, [&](const StripTile& tile, const Reads<T, 2>& bits) {
    TileValues values = strip.floats(bits[0]);
    const TileValues added = finish_tile<T, Factor::B>(strip, branch, tile, bits[1]);
    for_elements([&](int half, int i) { values[half][i] += added[half][i]; });
    const auto rounded = strip.round(tile, values);  // so that normalising `sum` again gives the same result
    strip.write(sum, tile, rounded);
    values = strip.floats(rounded);
    for_elements([&](int half, int i) { squares[half] += values[half][i] * values[half][i]; });
  });
  TwoRows<float> inverse_rms = strip.sum_rows(squares);
  for (float& value : inverse_rms.rows) value = rsqrtf((value / static_cast<float>(norm.width)) + norm.eps);

  StripWriter<T, Factor::A> writer(strip, out);
  const Matrix source = keeps ? sum : x;
  const auto read_sum = [&](const StripTile& tile) { return strip.read_last(source, tile.column); };
  strip.sweep(x.columns, read_sum, [&](const StripTile& tile, const TileBits<T>& bits) {
    TileValues values = strip.floats(bits);
    const Floats<kPack> weight = load<kPack>(norm.weight + tile.column);
    for_elements([&](int half, int i) { values[half][i] = values[half][i] * inverse_rms[half] * weight[i]; });
    writer.write(tile, strip.round(tile, values));
  });
  writer.finish();
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rms_norm_backward_kernel(Unfinished dy, Matrix x, Norm norm, FusedResult dx) {
  const Strip<T> strip(x.rows);
  TwoRows<float> squares = {};
  TwoRows<float> dots = {};
  const auto read_two = [&](const StripTile& tile) {
    return Reads<T, 2>{strip.read(dy.values, tile.column), strip.read(x, tile.column)};
  };
  strip.sweep(x.columns, read_two, [&](const StripTile& tile, const Reads<T, 2>& bits) {
    const TileValues gradient = strip.floats(finish_in_place<T, Factor::A>(strip, dy, tile, bits[0]));
    if (!tile.exists) return;
    const TileValues input = strip.floats(bits[1]);
    const Floats<kPack> weight = load<kPack>(norm.weight + tile.column);
    for_elements([&](int half, int i) {
      squares[half] += input[half][i] * input[half][i];
      dots[half] += gradient[half][i] * weight[i] * input[half][i];
    });
  });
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
  strip.sweep(x.columns, read_three, [&](const StripTile& tile, const Reads<T, 3>& bits) {
    const TileValues gradient = strip.floats(bits[0]);
    const TileValues input = strip.floats(bits[1]);
    TileValues result = strip.floats(bits[2]);
    const Floats<kPack> weight = load<kPack>(norm.weight + tile.column);
    for_elements([&](int half, int i) {
      result[half][i] += inverse_rms[half] * ((gradient[half][i] * weight[i]) - (input[half][i] * projection[half]));
    });
    writer.write(tile, strip.round(tile, result));
  });
  writer.finish();
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_glu_kernel(Activation activation, Unfinished gate_up, FusedResult out) {
  const Strip<T> strip(out.values.rows);
  const auto inner = static_cast<int>(out.values.columns);
  StripWriter<T, Factor::A> writer(strip, out);
  const auto read = [&](const StripTile& tile) {
    return Reads<T, 2>{strip.read_last(gate_up.values, tile.column),
                       strip.read_last(gate_up.values, inner + tile.column)};
  };
  strip.sweep(inner, read, [&](const StripTile& tile, const Reads<T, 2>& bits) {
    const Reads<T, 2> both = {finish_in_place<T, Factor::B>(strip, gate_up, tile, bits[0]),
                              finish_in_place<T, Factor::B>(strip, gate_up, tile.shifted(inner), bits[1])};
    const TileValues gate = strip.floats(both[0]);
    TileValues up = strip.floats(both[1]);
    for_elements([&](int half, int i) { up[half][i] *= activate(activation, gate[half][i]).value; });
    writer.write(tile, strip.round(tile, up));
  });
  writer.finish();
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_glu_backward_kernel(Activation activation, Unfinished dy, Matrix gate_up, FusedResult d_gate_up, Matrix out) {
  const Strip<T> strip(gate_up.rows);
  const auto inner = static_cast<int>(dy.values.columns);
  StripWriter<T, Factor::B> writer(strip, d_gate_up);
  const auto read = [&](const StripTile& tile) {
    return Reads<T, 3>{strip.read_last(dy.values, tile.column), strip.read_last(gate_up, tile.column),
                       strip.read_last(gate_up, inner + tile.column)};
  };
  strip.template sweep<Reading::InTurn>(inner, read, [&](const StripTile& tile, const Reads<T, 3>& bits) {
    // Each result reuses the registers of an input.
    TileValues d_up = finish_tile<T, Factor::A>(strip, dy, tile, bits[0]);
    TileValues d_gate = strip.floats(bits[1]);
    TileValues result = strip.floats(bits[2]);
    for_elements([&](int half, int i) {
      const float gradient = d_up[half][i];
      const float up = result[half][i];
      const Activated activated = activate(activation, d_gate[half][i]);
      d_gate[half][i] = gradient * up * activated.slope;
      d_up[half][i] = gradient * activated.value;
      result[half][i] = up * activated.value;
    });
    strip.write(out, tile, strip.round(tile, result));
    const Reads<T, 2> rounded = {strip.round(tile, d_gate), strip.round(tile, d_up)};
    writer.write(tile, rounded[0]);
    writer.write(tile.shifted(inner), rounded[1]);
  });
  writer.finish();
}

// Sweeps the first half of every head, including v's, and takes each tile together with the tile it is rotated with.
// read(column) gives a tile's bits, and value(tile, bits) its values.
template <typename T, Factor Kind, typename Read, typename Value>
__device__ void turn_heads(const Strip<T>& strip, const Rotation& rotation, const FusedResult& out, Read read,
                           Value value) {
  const auto pairs = static_cast<int>(rotation.pairs);
  const float sign = rotation.inverse ? -1 : 1;
  StripWriter<T, Kind> writer(strip, out);
  const auto column_of = [&](int pack) { return (pack * kPack) + (pack * kPack / pairs * pairs); };
  const auto read_both = [&](const StripTile& tile) {
    return Reads<T, 2>{read(tile.column), read(tile.column + pairs)};
  };
  const auto packs = static_cast<int>(out.values.columns / 2 / kPack);
  strip.sweep(packs, column_of, read_both, [&](const StripTile& tile, const Reads<T, 2>& bits) {
    TileValues low = value(tile, bits[0]);
    TileValues high = value(tile.shifted(pairs), bits[1]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tile.column >= rotation.heads * rotation.head_size) break;
      const int64_t angle = (strip.token(half) * pairs) + (tile.column % pairs);
      const Floats<kPack> cos = load<kPack>(rotation.cos + angle);
      const Floats<kPack> sin = load<kPack>(rotation.sin + angle);
      for (int i = 0; i < kPack; ++i) {
        const float turned_low = (low[half][i] * cos[i]) - (sign * high[half][i] * sin[i]);
        high[half][i] = (high[half][i] * cos[i]) + (sign * low[half][i] * sin[i]);
        low[half][i] = turned_low;
      }
    }
    writer.write(tile, strip.round(tile, low));
    writer.write(tile.shifted(pairs), strip.round(tile, high));
  });
  writer.finish();
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1) fused_rope_kernel(Unfinished qkv, Rotation rotation, Matrix out) {
  const Strip<T> strip(out.rows);
  turn_heads<T, Factor::A>(
      strip, rotation, {.values = out}, [&](int column) { return strip.read_last(qkv.values, column); },
      [&](const StripTile& tile, const auto& bits) { return finish_tile<T, Factor::B>(strip, qkv, tile, bits); });
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads, 1)
    fused_rope_backward_kernel(Matrix dq, Matrix dk, Matrix dv, Rotation rotation, FusedResult d_qkv) {
  const Strip<T> strip(dq.rows);
  const auto first_k = static_cast<int>(dq.columns);
  const auto first_v = static_cast<int>(dq.columns + dk.columns);
  const auto read = [&](int column) {
    if (column < first_k) return strip.read_last(dq, column);
    return column < first_v ? strip.read_last(dk, column - first_k) : strip.read_last(dv, column - first_v);
  };
  turn_heads<T, Factor::B>(strip, rotation, d_qkv, read,
                           [&](const StripTile& /*tile*/, const auto& bits) { return strip.floats(bits); });
}

template <auto Kernel, typename... Arguments>
void launch_on_strips(const Matrix& result, Stream stream, Arguments... arguments) {
  launch<Kernel>({ceil_div(result.rows, kStripRows)}, kStripThreads, stream, arguments...);
}

}  // namespace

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

void fused::glu(Activation activation, const Unfinished& gate_up, const FusedResult& out, Stream stream) {
  dispatch_16_bit(out.values.dtype, [&]<typename T>() {
    launch_on_strips<fused_glu_kernel<T>>(out.values, stream, activation, gate_up, out);
  });
}

void fused::glu_backward(Activation activation, const Unfinished& dy, const Matrix& gate_up,
                         const FusedResult& d_gate_up, const Matrix& out, Stream stream) {
  dispatch_16_bit(gate_up.dtype, [&]<typename T>() {
    launch_on_strips<fused_glu_backward_kernel<T>>(gate_up, stream, activation, dy, gate_up, d_gate_up, out);
  });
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
