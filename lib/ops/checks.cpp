#include "ops/checks.h"

#include <deque>

#include "ops/check_cases.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/quantised.h"

namespace finetune::ops {
namespace {

void norm_case(Inputs& in) {
  const Norm norm{in.floats({in.columns}), in.columns, 1e-5};
  const Tensor x = in.matrix();
  add_rms_norm(x, in.matrix(), norm, in.output(), in.checked(in.operand(in.columns)));
  rms_norm_backward(in.matrix(), x, norm, Write::Accumulate, in.checked(in.operand(in.columns)));
}

void head_norm_case(Inputs& in) {
  const Norm norm{in.floats({3 * in.columns}), in.columns, 1e-5};
  const Tensor x = in.output(in.rows, 3 * in.columns);
  const Tensor before = in.output(in.rows, 3 * in.columns);
  const Tensor gradient = in.output(in.rows, 3 * in.columns);
  add_rms_norm(x, {}, norm, before, x);
  rms_norm_backward(gradient, before, norm, Write::Replace, gradient);
}

void rope_case(Inputs& in) {
  const Tensor angle = in.floats({in.rows, in.columns / 2});
  const Angles angles{angle.cos(), angle.sin()};
  rope(in.output(in.rows, 4 * in.columns), angles, 3, in.columns, Direction::Forward);
  rope(in.checked(in.operand(4 * in.columns)), angles, 3, in.columns, Direction::Backward);
}

template <Activation Kind>
void glu_case(Inputs& in) {
  const Tensor gate_up = in.matrix(in.rows, 2 * in.columns).mul_(4);
  const Tensor dy = in.output();
  glu(Kind, gate_up, in.checked(in.operand(in.columns)));
  glu_backward(Kind, dy, gate_up, in.checked(in.operand(2 * in.columns)), dy);
}

void lora_case(Inputs& in) {
  const std::vector<LoraModule> modules = {{in.floats({3, in.columns}), in.floats({7, 3}), 2, 0, 0},
                                           {in.floats({2, in.columns}), in.floats({5, 2}), 0.5, 3, 12}};
  const Dropout mask{in.token_keys(in.rows), 7, 0.3};
  place_lora(modules, in.output(8, in.columns), in.output(17, 8));
  dropout(in.matrix(), mask, in.output());
}

// The softmax and merging kernels, with a shared prefix, a window, a soft cap and sinks.
void plain_attention_case(Inputs& in) {
  const AttentionSetup setup{4, 2, std::min<int64_t>(in.columns, 40), AttentionMethod::Plain, false, in.device.type()};
  const AttentionStyle style = in.rows % 2 == 0 ? AttentionStyle{0.2} : AttentionStyle{0.2, 5, 2};
  const int64_t tokens = 7 + in.rows + 30;
  const Tensor qkv = in.matrix(tokens, 2 * setup.query_width());
  const Tensor out = in.output(tokens, setup.query_width());
  const Tensor d_qkv = in.output(tokens, qkv.size(1));
  const Tensor log_sum = in.floats({tokens, setup.heads});
  Attention attention(setup, {std::vector<int64_t>{7, in.rows, 30}, std::vector<int64_t>{-1, 0, 0}}, tokens, in.device);
  attention.forward(qkv, style, out, log_sum);
  if (in.rows > 2) add_sinks(in.floats({setup.heads}), out, log_sum);
  attention.backward(in.matrix(tokens, setup.query_width()).contiguous(), qkv, out, log_sum, style, d_qkv);
}

FourBit four_bit_of(const Tensor& values, bool double_quant, const kernels::Codebook& codebook = nf4_codebook()) {
  Arena arena(values.device(), std::max<int64_t>(1 << 20, values.numel()));  // the weight's views keep the memory alive
  FourBit weight = FourBit::take(arena, values.numel(), codebook, double_quant);
  quantize(values.contiguous(), weight);
  return weight;
}

void four_bit_case(Inputs& in) {
  const int64_t rows = in.columns > 1000 ? 16 : 3;  // 16 long rows fill more than one group of scales
  for (const bool nf4 : {true, false}) {
    const Tensor values = in.matrix(rows, in.columns).contiguous();
    values.view(-1).slice(0, 0, values.numel() > 128 ? 64 : 1).zero_();
    const FourBit weight = four_bit_of(values, /*double_quant=*/nf4, nf4 ? nf4_codebook() : fp4_codebook());
    in.outputs.insert(in.outputs.end(), {weight.codes, weight.absmax});
    dequantise(weight, in.output(rows, in.columns));
  }
}

void eight_bit_case(Inputs& in) {
  Arena arena(in.device, 1 << 20);
  const EightBit weight = EightBit::take(arena, in.rows + 1, in.columns);
  const Tensor values = in.matrix(in.rows + 1, in.columns);
  values[0].zero_();
  quantize(values, {in.checked(weight.codes), in.checked(weight.scales)});
  dequantise(weight, in.output(in.rows + 1, in.columns));
}

void noise_case(Inputs& in) { add_noise(in.token_keys(in.rows), in.integers(in.rows, 9) + 1, 7, 50, in.output()); }

void fp8_weight_case(Inputs& in) {
  const int64_t columns = round_up(in.columns % 100, 16);
  const FourBit weight = four_bit_of(in.matrix(272, columns), /*double_quant=*/false);
  dequantise(weight, in.checked(in.fp8(272, columns)), 64);
  dequantise(weight, in.checked(in.fp8(columns, 288).narrow(1, 16, 272).t()), 64);
}

// Each combination of transposes, with a result that is wider than a block of the CPU's matmul.
void wide_matmul_case(Inputs& in) {
  const int64_t width = std::min<int64_t>(in.columns, 216);
  const Tensor x = in.matrix();
  const std::array out = {in.output(in.rows, width), in.output(in.rows, width), in.floats({in.columns, width})};
  matmul(x, in.matrix(width, in.columns).t(), out[0], out[0], 0.5);
  matmul(x, in.matrix(in.columns, width), out[1]);
  matmul(x.t(), in.matrix(in.rows, width), in.checked(out[2]), out[2]);
}

void fp8_matmul_case(Inputs& in) {
  const Operand x = in.operand(48);
  const Tensor weight = in.fp8(32, 48);
  const Tensor residual = in.matrix(in.rows, 32);
  for (const bool scales_within : {true, false}) {
    const Tensor y = in.output(in.rows, 32);
    if (scales_within && try_scaled_matmul(x, weight.t(), y, residual, 0.25)) continue;
    matmul(x.fp8, weight.t(), y, {}, 0.25);
    add_lora({}, x.scales, residual, y);
  }
}

template <kernels::Rule Kind>
void optimizer_case(Inputs& in) {
  const int64_t count = in.rows * in.columns;
  const auto buffer = [&] { return in.checked(in.floats({count})); };
  const OptimizerBuffers buffers{buffer(), in.floats({count}), buffer(), buffer().abs_(), buffer()};
  const OptimizerStep step{Kind,  0.5F, 1,     0.05F, 0.01F,     0.01F, 0.9F, 0.2F, 0.8F, in.rows % 2 == 0,
                           0.95F, 0.5F, 1e-6F, 0.1F,  count / 2, 3};
  optimize(buffers, step, in.checked(in.floats({1})));
  const Tensor infinite_norm = in.floats({1});
  buffers.gradients[count - 1].fill_(INFINITY);
  optimize(buffers, step, infinite_norm);
  in.outputs.insert(in.outputs.end(), {buffers.gradients + 1, infinite_norm.isinf()});
}

void four_bit_matmul_case(Inputs& in) {
  const FourBit weight = four_bit_of(in.matrix(19, in.columns), /*double_quant=*/true);
  multiply(in.matrix(), weight, in.output(in.rows, 19));
}

// Each tile size, with modules that end inside a tile. The second module has no adapter.
void four_bit_projection_case(Inputs& in) {
  const int64_t columns = round_up(in.columns, kernels::kProjectionMultiple);
  const std::vector<LoraModule> lora = {{in.floats({16, 1}), in.floats({70, 16}), 2, 0, 0},
                                        {in.floats({3, 1}), in.floats({8, 3}), 0.5, 16, 89}};
  std::vector<FourBit> weights;
  for (const int64_t outs : {70, 19, 8}) weights.push_back(four_bit_of(in.matrix(outs, columns), in.rows % 2 == 0));
  const std::array<FourBitModule, 3> modules = {
      {{weights.data(), 70, lora.data()}, {&weights[1], 19, nullptr}, {&weights[2], 8, &lora[1]}}};
  for (const int64_t tokens : {in.rows, 3 * in.rows, (6 * in.rows) + 4}) {
    const Tensor x = in.matrix(tokens, columns);
    const Tensor u = in.matrix(tokens, 24);
    const Tensor residual = tokens % 2 == 0 ? in.matrix(tokens, 97) : Tensor();
    four_bit_projection(x, modules, u, residual, in.output(tokens, 97));
  }
}

// Both directions, with LoRA's rows and columns beside the codes. The modules end within blocks of the CPU's matmul.
void matmul_with_codes_case(Inputs& in) {
  const int64_t columns = round_up(in.columns, kernels::kBlockSize);
  std::vector<FourBit> weights;
  for (const int64_t outs : {176, 16, 640}) weights.push_back(four_bit_of(in.matrix(outs, columns), in.rows % 2 == 0));
  const std::array<FourBitModule, 3> modules = {{{weights.data(), 176}, {&weights[1], 16}, {&weights[2], 640}}};
  for (const int64_t ranks : {0, 24}) {
    const Tensor residual = ranks > 0 ? in.matrix(in.rows, 832) : Tensor();
    const std::array inputs = {in.matrix(in.rows, columns + ranks), in.matrix(in.rows, 832 + ranks)};
    const Tensor whole = in.matrix(832 + ranks, columns + ranks);
    matmul_with_codes(inputs[0], whole.narrow(0, 0, 832).t(), modules, in.output(in.rows, 832), residual);
    matmul_with_codes(inputs[1], whole.narrow(1, 0, columns), modules, in.output(in.rows, columns));
  }
}

// Decoding multiplies by the float32 A itself.
void lora_down_case(Inputs& in) {
  const std::vector<LoraModule> modules = {{in.floats({19, in.columns}), in.floats({1, 19})}};
  const DroppedModules lora{modules};
  multiply(in.matrix(), LoraProduct{modules[0].a.t(), lora, in.output(in.rows, 19)});
}

// Groups of query heads that fill a block, underfill a block, or need two blocks; and rows long enough to be split.
void cached_attention_case(Inputs& in) {
  const int64_t size = in.columns > 512 ? 256 : in.columns;
  const int64_t tokens = std::min<int64_t>(in.rows, 2);
  for (const auto& [group, longest] : {std::pair<int64_t, int64_t>{1, 50}, {2, 50}, {4, 400}, {7, 150}, {11, 20}}) {
    const int64_t capacity = longest + 40;
    const CachedKeys keys{in.matrix(capacity, 4 * size).contiguous(), in.integers(capacity, capacity),
                          in.integers(tokens, 40) + longest, in.integers(tokens, longest),
                          in.rows > 2 ? in.floats({2 * group}) + 2 : Tensor()};
    keys.positions[0].fill_(longest - 1);
    const Tensor q = in.matrix(tokens, 2 * group * size);
    const AttentionStyle style = in.rows % 2 == 0 ? AttentionStyle{0.2} : AttentionStyle{0.2, longest / 3, 2};
    attend_to_cache(q, keys, size, style, in.output(tokens, q.size(1)));
  }
}

// A fused op's arguments. The number of rows decides whether a case has dropout, FP8, and one module or three.
class FusedInputs {
 public:
  explicit FusedInputs(Inputs& in) : tokens((4 * in.rows) - 3), width(round_up(in.columns, 16)), in_(in) {}

  Tensor matrix(int64_t columns) const { return in_.matrix(tokens, columns); }
  Operand output(int64_t columns) {
    const Tensor values = matrix(columns);
    return in_.checked(fp8() ? Operand{values, in_.fp8(tokens, columns), in_.floats({tokens})} : values);
  }

  struct Module {
    int64_t lora_rank;
    int64_t first_out;
    int64_t outs;
  };
  struct Placed {
    std::vector<LoraModule> modules;
    Tensor a;
    Tensor b;
  };

  // The adapters of a square projection.
  const Placed& place(int64_t columns, const std::vector<Module>& modules) {
    Placed& placed = placed_.emplace_back();
    int64_t lora_ranks = 0;
    for (const auto& [lora_rank, first_out, outs] : modules) {
      placed.modules.push_back(
          {in_.floats({lora_rank, columns}), in_.floats({outs, lora_rank}), 0.5, lora_ranks, first_out});
      lora_ranks += lora_rank;
    }
    placed.a = in_.matrix(lora_ranks, columns);
    placed.b = in_.matrix(columns, lora_ranks);
    place_lora(placed.modules, placed.a, placed.b);
    return placed;
  }

  // Some outputs have no adapter, and one module has more ranks than a group.
  const Placed& place(int64_t columns) {
    const int64_t outs = columns / 4;
    if (in_.rows == 1) return place(columns, {{8, 0, outs}});
    return place(columns, {{16, 0, outs}, {4, 3 * columns / 8, outs}, {20, 6 * columns / 8, outs}});
  }

  // A matmul's result that still lacks u b', or in the backward pass du a.
  Unfinished unfinished(const Placed& placed, Direction direction) const {
    const bool forward = direction == Direction::Forward;
    const auto& [modules, a, b] = placed;
    const Tensor values = matrix(a.size(1));
    const LoraTerm term{matrix(a.size(0)), forward ? b.t() : a, {modules, forward ? Dropout{} : dropout()}};
    return {values, fp8() ? in_.floats({tokens}) : Tensor(), term};
  }

  // u = x a', or in the backward pass du = dy b.
  LoraProduct product(const Placed& placed, Direction direction) {
    const bool forward = direction == Direction::Forward;
    const auto& [modules, a, b] = placed;
    return {forward ? a.t() : b, {modules, forward ? dropout() : Dropout{}}, in_.output(tokens, a.size(0))};
  }

  int64_t tokens;
  int64_t width;

 private:
  bool fp8() const { return in_.rows > 2; }
  Dropout dropout() const { return {in_.token_keys(tokens), 7, in_.rows % 2 == 0 ? 0.3 : 0}; }

  Inputs& in_;
  std::deque<Placed> placed_;  // owns the modules that the ops' arguments refer to
  fused::WithPolicy always_{fused::Policy::Always};
};

void fused_norm_case(Inputs& inputs) {
  FusedInputs in(inputs);
  const Norm norm{inputs.floats({in.width}), in.width, 1e-5};
  const Tensor x = in.matrix(in.width);
  const Tensor sum = inputs.output(in.tokens, in.width);
  for (const Unfinished& branch : {Unfinished{}, in.unfinished(in.place(in.width), Direction::Forward)}) {
    const Operand out = in.output(in.width);
    fused::add_rms_norm(x, branch, norm, sum, out, in.product(in.place(in.width), Direction::Forward));
  }
  const Unfinished dy = in.unfinished(in.place(in.width), Direction::Backward);
  const Operand dx = in.output(in.width);
  fused::rms_norm_backward(dy, x, norm, dx, in.product(in.place(in.width), Direction::Backward));
  inputs.checked(dy.values);
}

void fused_finish_case(Inputs& inputs) {
  FusedInputs in(inputs);
  for (const Direction direction : {Direction::Forward, Direction::Backward}) {
    const Unfinished result = in.unfinished(in.place(in.width), direction);
    fused::finish(result, direction == Direction::Forward ? in.matrix(in.width) : Tensor());
    inputs.checked(result.values);
  }
}

template <Activation Kind>
void fused_glu_case(Inputs& inputs) {
  FusedInputs in(inputs);
  Arena scratch(inputs.device, 16 << 20);
  // Up alone; one module for both halves; or gate and up, with more ranks than a group.
  std::vector<FusedInputs::Module> halves = {{20, 0, in.width}, {4, in.width, in.width}};
  if (inputs.rows <= 2) halves = {{8, inputs.rows == 1 ? in.width : 0, inputs.rows * in.width}};
  const FusedInputs::Placed& gate_up = in.place(2 * in.width, halves);
  const FusedInputs::Placed& down = in.place(in.width, {{inputs.rows == 9 ? 32 : 16, 0, in.width}});

  const Unfinished both = in.unfinished(gate_up, Direction::Forward);
  const Operand out = in.output(in.width);
  fused::glu(Kind, both, out, in.product(down, Direction::Forward), &scratch);
  inputs.checked(both.values);

  const Unfinished dy = in.unfinished(down, Direction::Backward);
  const Operand gradient = in.output(2 * in.width);
  const LoraProduct du = in.product(gate_up, Direction::Backward);
  const AGradient da{dy.term.left, dy.term.lora, down.modules[0].a, &scratch};
  fused::glu_backward(Kind, dy, in.matrix(2 * in.width), gradient, du,
                      {da, {both.term.left, gate_up.modules}, dy.values}, &scratch);
  // These sums are in float32, but of rounded terms.
  inputs.checked(da.sum.to(inputs.dtype));
  for (const LoraModule& module : gate_up.modules) inputs.checked(module.b.to(inputs.dtype));
}

// Three query heads, and one head each of keys and values.
void fused_rope_case(Inputs& inputs) {
  FusedInputs in(inputs);
  const int64_t size = std::min<int64_t>(in.width, 256);
  const Tensor angle = inputs.floats({in.tokens, size / 2});
  const Angles angles{angle.cos(), angle.sin()};
  const Unfinished qkv = in.unfinished(in.place(5 * size), Direction::Forward);
  fused::rope(qkv, angles, 4, size);
  inputs.checked(qkv.values);

  std::vector<Tensor> parts;
  for (const int64_t heads : {3, 1, 1}) parts.push_back(in.matrix(heads * size).unflatten(1, {heads, size}));
  const Operand d_qkv = in.output(5 * size);
  fused::rope_backward(parts[0], parts[1], parts[2], angles, d_qkv,
                       in.product(in.place(5 * size), Direction::Backward));
}

void cross_entropy_case(Inputs& in) {
  for (const LossSettings settings : {LossSettings{in.columns - 3, 0, 0.5}, {in.columns, 5, 2}, {in.columns, 0, 0}}) {
    const Tensor logits = in.output().mul_(8);
    const Tensor losses = in.checked(in.floats({in.rows}));
    cross_entropy(logits, in.integers(in.rows, settings.vocabulary), settings, losses);
  }
}

// Modules whose ranks start inside a pack; and, on small shapes, a module with more ranks than one block takes.
void lora_matmuls_case(Inputs& in) {
  std::vector<LoraModule> modules;
  int64_t lora_ranks = 0;
  for (const int64_t lora_rank : {16, 3, in.columns < 200 && in.rows < 200 ? 70 : 8}) {
    modules.push_back({in.floats({lora_rank, 1}), in.floats({1, lora_rank}), 1, lora_ranks, std::ssize(modules)});
    lora_ranks += lora_rank;
  }
  const DroppedModules lora{modules, {in.token_keys(in.rows), 7, 0.3}};
  const Tensor x = in.matrix();
  const Tensor a = in.matrix(lora_ranks, in.columns);
  const Tensor du = in.matrix(in.rows, lora_ranks);
  Arena scratch(in.device, 32 << 20);
  dropped_down(x, a, lora, in.output(in.rows, lora_ranks));
  add_dropped_a_gradient(du, x, lora, scratch, in.checked(in.floats({lora_ranks, in.columns})));
  add_lora({du, a, lora}, {}, {}, in.output());
  add_lora({du, in.matrix(in.columns, lora_ranks).t(), {modules}}, in.floats({in.rows}), x, in.output());
  add_lora({}, in.floats({in.rows}), {}, in.output());
}

void matmul_case(Inputs& in) {
  const Tensor x = in.matrix();
  const Tensor weight = in.matrix(24, in.columns);
  const Tensor dy = in.matrix(in.rows, 24);
  const std::array out = {in.output(in.rows, 24), in.output(), in.floats({3, in.columns}), in.output(in.rows, 1)};
  matmul(x, weight.t(), out[0], in.matrix(in.rows, 24));
  matmul(dy, weight, out[1]);
  matmul(dy.narrow(1, 5, 3).t(), x, in.checked(out[2]), out[2], 0.5);
  matmul(x, weight.narrow(0, 3, 1).t(), out[3]);
}

std::vector<KernelCase> kernel_cases(at::Device device) {
  const std::vector halves = {at::kHalf, at::kBFloat16};
  std::vector<KernelCase> cases = {
      {"rms_norm", norm_case},
      {.name = "rms_norm by head", .run = head_norm_case, .more_shapes = {{9, 128}, {3, 16}, {2, 256}}},
      {"rope", rope_case},
      {"swiglu", glu_case<Activation::Silu>},
      {"geglu", glu_case<Activation::GeluTanh>},
      {"fp8 cast", [](Inputs& in) { cast_to_fp8(in.checked(in.operand(in.columns))); }},
      {"cross_entropy", cross_entropy_case},
      {"lora and dropout", lora_case},
      {"lora's matmuls", lora_matmuls_case},
      {"plain attention", plain_attention_case},
      {"4-bit weights", four_bit_case},
      {"4-bit weights to fp8", fp8_weight_case},
      {"matmul", matmul_case},
      {"wide matmul", wide_matmul_case},
      {"fp8 matmul", fp8_matmul_case, {at::kBFloat16}, 89},
      {"8-bit weights", eight_bit_case},
      {"noise", noise_case},
      {"adam", optimizer_case<kernels::Rule::Adam>},
      {"sgd", optimizer_case<kernels::Rule::Sgd>},
      {"lion", optimizer_case<kernels::Rule::Lion>},
      {"4-bit matmul", four_bit_matmul_case},
      {"4-bit projection", four_bit_projection_case, halves},
      {"lora down", lora_down_case},
      {.name = "cached attention", .run = cached_attention_case, .more_shapes = {{1, 512}, {1, 300}}}};
  if (runs_cpu_kernels(device)) {
    cases.insert(cases.end(), {{"4-bit projection", four_bit_projection_case, {at::kFloat}},
                               {"matmul with codes", matmul_with_codes_case, {at::kFloat}, 0, {{1200, 64}}}});
  } else {
    cases.insert(cases.end(), {{"fused addition", fused_finish_case, halves},
                               {"fused rms_norm", fused_norm_case, halves},
                               {"fused swiglu", fused_glu_case<Activation::Silu>, halves, 0, {{140, 48}}},
                               {"fused geglu", fused_glu_case<Activation::GeluTanh>, halves},
                               {"fused rope", fused_rope_case, halves}});
  }
  for (const auto more : {expert_cases, packed_cases, recurrence_cases})
    std::ranges::copy(more(), std::back_inserter(cases));
  return cases;
}

// Two units in the last place. float32 also allows for the fast exponential and for sums in another order.
double tolerance_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return 1e-5;
  return dtype == at::kHalf || dtype == at::kBFloat16 ? tolerance_in_a_run(dtype) : 0;
}

// Runs a case, and returns the tensors to compare. The kernel's values may differ from the reference's by a rounding,
// so an FP8 copy is checked against the values beside it, through two tensors that are all ones for an exact cast.
std::vector<Tensor> outputs_of(void (*run)(Inputs&), Inputs inputs) {
  run(inputs);
  std::vector<Tensor> outputs;
  for (const auto& [values, fp8, scales] : inputs.outputs) {
    outputs.push_back(values.cpu());
    if (!fp8.defined()) continue;
    const Tensor wide = values.cpu().to(at::kFloat);
    const Tensor largest = wide.abs().amax(1);
    const Tensor cast = (wide * (448 / largest.to(at::kDouble)).to(at::kFloat).unsqueeze(1)).to(at::kFloat8_e4m3fn);
    outputs.insert(outputs.end(), {scales.cpu() * 448 / largest, fp8.cpu().to(at::kFloat).eq(cast.to(at::kFloat))});
  }
  return outputs;
}

std::vector<at::ScalarType> types_of(int capability) {
  if (capability < 80) return {at::kFloat, at::kHalf};
  return {at::kFloat, at::kHalf, at::kBFloat16};
}

// Returns the first output's result that fails, or else the result with the largest error.
CheckResult check(const char* op, void (*run)(Inputs&), const Inputs& inputs, std::optional<double> tolerance = {}) {
  const std::vector<Tensor> expected = [&] {
    const ReferencesOnly references;
    return outputs_of(run, {at::kCPU, inputs.dtype, inputs.rows, inputs.columns});
  }();
  CheckResult worst{fmt::format("{} ({}, {} x {})", op, c10::toString(inputs.dtype), inputs.rows, inputs.columns)};
  try {
    const std::vector<Tensor> actual = outputs_of(run, inputs);
    for (size_t i = 0; i < expected.size() && worst.passed(); ++i) {
      const Tensor wanted = expected[i].to(at::kDouble);
      const auto error = ((actual[i].to(at::kDouble) - wanted).abs().max() / wanted.abs().max()).item<double>();
      const CheckResult result{worst.name, error, tolerance.value_or(tolerance_of(expected[i].scalar_type()))};
      if (!result.passed() || error > worst.error) worst = result;
    }
    return worst;
  } catch (const std::runtime_error& error) {  // a launch or a matmul that is refused should not hide the other results
    if (!fatal_gpu_error().empty()) throw;
    return {worst.name, NAN, 0, error.what()};
  }
}

}  // namespace

std::vector<CheckResult> check_kernels(at::Device device, int capability) {
  // One row; widths that are not and that are multiples of a pack; and rows longer than one sweep of a block.
  Shapes shapes = {{1, 6}, {9, 111}, {10, 48}, {2, 4176}};
  // For the CPU: whole blocks of codes with one, two and four tokens at a time, and a matmul of many blocks.
  if (runs_cpu_kernels(device)) shapes.insert(shapes.end(), {{7, 192}, {301, 709}});

  std::vector<CheckResult> results;
  for (const auto& [name, run, types, least_capability, more_shapes] : kernel_cases(device)) {
    for (const at::ScalarType dtype : types_of(capability)) {
      if (capability < least_capability || std::ranges::count(types, dtype) == 0) continue;
      for (const Shapes& some : {shapes, more_shapes}) {
        for (const auto& [rows, columns] : some) results.push_back(check(name, run, {device, dtype, rows, columns}));
      }
    }
  }
  return results;
}

// cuBLASLt splits long sums, and tensor cores round them towards zero, so these checks have a run's wider tolerance.
std::vector<CheckResult> check_long_sums(at::Device device, int capability) {
  std::vector<CheckResult> results;
  for (const at::ScalarType dtype : types_of(capability)) {
    const double tolerance = tolerance_in_a_run(dtype);
    results.push_back(check("matmul over tokens", matmul_case, {device, dtype, 16384, 256}, tolerance));
    results.push_back(check("matmul over a vocabulary", matmul_case, {device, dtype, 16, 131072}, tolerance));
    results.push_back(check("lora's matmuls", lora_matmuls_case, {device, dtype, 4099, 136}, tolerance));
    results.push_back(check("cross_entropy", cross_entropy_case, {device, dtype, 2, 262208}, tolerance));
  }
  return results;
}

std::vector<CheckResult> check_attention(at::Device device, int capability) {
  std::vector<CheckResult> results;
  for (const at::ScalarType dtype : types_of(capability)) {
    for (const int64_t size : {64, 96, 128, 256}) {
      AttentionCheck check(dtype, {1 / std::sqrt(size), /*window=*/1}, device);
      const auto add = [&](AttentionMethod method, bool cudnn = false) {
        const AttentionSetup setup{4, 2, size, method, cudnn, device.type(), dtype == at::kFloat ? 4 : 2};
        // These methods round the attention weights to the stored type too.
        std::ranges::move(check.compare(setup, 2 * tolerance_of(dtype)), std::back_inserter(results));
      };
      add(AttentionMethod::Plain);
      add(device.is_cpu() ? AttentionMethod::Cpu : AttentionMethod::Efficient);
      if (device.is_cpu() || dtype == at::kFloat) continue;
      if (capability >= 80) add(AttentionMethod::Flash);
      if (capability >= 90 && size <= 128) add(AttentionMethod::Flash, /*cudnn=*/true);
    }
  }
  return results;
}

}  // namespace finetune::ops
