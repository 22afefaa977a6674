#include "ops/fused.h"

#include <bit>

#include "kernels/fused.h"
#include "ops/dispatch.h"
#include "ops/streams.h"

namespace finetune::ops::fused {
namespace {

namespace gpu = kernels::fused;
using kernels::LoraFactor;

constexpr int64_t kTokensThatFillAGpu = 2048;  // each block takes 16 tokens

bool has_aligned_rows(const Tensor& x) {
  return !x.defined() || (!x.is_meta() && x.element_size() == 2 && x.stride(1) == 1 && x.size(1) % 8 == 0 &&
                          x.stride(0) % 8 == 0 && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0);
}

// Undoes the transposition with which the forward pass gives a factor to LoraTerm and LoraProduct.
Tensor as_placed(const Tensor& factor) { return factor.defined() && factor.stride(1) != 1 ? factor.t() : factor; }

int64_t count_groups(const DroppedModules& lora) {
  int64_t groups = 0;
  for (const LoraModule& module : lora.modules) groups += ceil_div(module.lora_rank(), kernels::kGroupRanks);
  return groups;
}

bool suits_kernel(const Tensor& factor, const DroppedModules& lora, const Tensor& by_token) {
  if (lora.modules.empty()) return true;
  const Tensor placed = as_placed(factor);
  return count_groups(lora) <= LoraFactor::kMostGroups && has_aligned_rows(placed) && has_aligned_rows(by_token) &&
         placed.size(0) * placed.stride(0) <= UINT32_MAX &&
         std::ranges::all_of(lora.modules, [](const LoraModule& module) { return module.lora_rank() % 4 == 0; });
}

LoraFactor kernel_factor(const Tensor& factor, const DroppedModules& lora) {
  LoraFactor result{matrix(as_placed(factor))};
  for (const LoraModule& module : lora.modules) {
    for_chunks(module.lora_rank(), kernels::kGroupRanks, [&](RowRange ranks) {
      result.groups[result.count++] = {static_cast<int>(module.first_lora_rank + ranks.first),
                                       static_cast<int>(ranks.count), lora.dropout.of(module).for_kernel(),
                                       static_cast<int>(module.first_out),
                                       static_cast<int>(module.first_out + module.out())};
    });
  }
  return result;
}

// The next two give lazy arguments for bind_kernel. With `write_back`, the kernel also stores the finished input.
auto input_of(const Unfinished& in, bool write_back = false) {
  return [&in, write_back]() -> kernels::Unfinished {
    return {raw(in.values), raw(in.row_scales), raw(in.term.left), kernel_factor(in.term.right, in.term.lora),
            matrix(write_back && !in.is_finished() ? in.values : Tensor())};
  };
}

auto result_of(const Operand& out, const LoraProduct& next) {
  return [&]() -> kernels::FusedResult {
    return {raw(out.values), raw(out), kernel_factor(next.right, next.lora), raw(next.result)};
  };
}

// One call of a fused op, which picks between the kernel and the separate ops.
struct Call {
  const char* op;
  const Unfinished& in;
  const Operand& out;
  const LoraProduct& next;
  bool suits;             // whether the op's own conditions for its kernel hold
  Tensor other_output{};  // may be undefined
  bool copies = false;    // the kernel saves a copy, and so is useful even without an adapter

  void run(const Kernel& kernel, const std::function<void()>& plain) const {
    const auto separately = [&] {
      finish(in);
      plain();
      multiply(out.values, next);
    };
    const auto together = [&] {
      dispatch(name().c_str(), {out.values, out.fp8, out.scales, next.result, other_output}, kernel, {}, [&] {
        const ReferencesOnly references;
        separately();
      });
    };
    can_fuse() && is_chosen(together, separately) ? together() : separately();
  }

  // The self-check judges each name once.
  std::string name() const { return in.is_finished() ? op : fmt::format("{} with LoRA's sum", op); }

  bool can_fuse() const {
    const bool saves = copies || !in.is_finished() || !next.lora.modules.empty();
    return saves && suits && runs_gpu_code(out.values.device()) && has_aligned_rows(in.values) &&
           has_aligned_rows(out.values) && has_aligned_rows(other_output) &&
           suits_kernel(in.term.right, in.term.lora, in.term.left) && suits_kernel(next.right, next.lora, next.result);
  }

  // Measuring repeats both variants in place, and so ruins the results. Both variants must have run before.
  bool is_chosen(const std::function<void()>& together, const std::function<void()>& separately) const {
    Choices& choices = Choices::of_process();
    if (choices.policy == Policy::Never || choices.banned.contains(name())) return false;
    if (choices.policy == Policy::Always) return true;
    const int64_t tokens = out.values.size(0);
    const std::string kind =
        fmt::format("{} {}x{} {} {} {} {}", name(), std::bit_ceil(static_cast<uint64_t>(tokens)), out.values.size(1),
                    count_groups(in.term.lora), count_groups(next.lora), out.fp8.defined() || in.row_scales.defined(),
                    in.term.lora.dropout.probability + next.lora.dropout.probability > 0);
    if (choices.policy == Policy::Measure && !choices.faster.contains(kind)) {
      const std::vector<double> seconds = seconds_on_gpu(out.values.device(), {together, separately});
      choices.faster[kind] = seconds[0] < seconds[1];
    }
    const auto known = choices.faster.find(kind);
    return known != choices.faster.end() ? known->second : tokens >= kTokensThatFillAGpu;
  }
};

bool is_over_rows(const Norm& norm, const Tensor& x) {
  return norm.weight.defined() && norm.width == x.size(1) && has_aligned_rows(x);
}

bool turns_whole_heads(const Angles& angles, int64_t head_size) {
  return 2 * angles.cos.size(1) == head_size && angles.cos.size(1) % 8 == 0;
}

}  // namespace

Choices& Choices::of_process() {
  static Choices choices;
  return choices;
}

void add_rms_norm(const Tensor& x, const Unfinished& branch, const Norm& norm, const Tensor& sum, const Operand& out,
                  const LoraProduct& next) {
  ensure_alike(x, {branch.values, sum, out.values});
  ensure(sum.defined() || !branch.values.defined(), "a residual sum is kept");
  const auto kernel = bind_kernel(gpu::add_rms_norm, x, input_of(branch), norm, sum, result_of(out, next));
  Call{"fused RMSNorm", branch, out, next, is_over_rows(norm, x), sum}.run(
      kernel, [&] { ops::add_rms_norm(x, branch.values, norm, sum, out); });
}

void rms_norm_backward(const Unfinished& dy, const Tensor& x, const Norm& norm, const Operand& dx,
                       const LoraProduct& next) {
  ensure_alike(x, {dy.values, dx.values});
  const auto kernel =
      bind_kernel(gpu::rms_norm_backward, input_of(dy, /*write_back=*/true), x, norm, result_of(dx, next));
  Call{"fused RMSNorm's gradient", dy, dx, next, is_over_rows(norm, x), dy.values}.run(
      kernel, [&] { ops::rms_norm_backward(dy.values, x, norm, Write::Accumulate, dx); });
}

void glu(Activation activation, const Unfinished& gate_up, const Operand& out, const LoraProduct& next) {
  ensure(gate_up.values.size(0) == out.values.size(0) && gate_up.values.size(1) == 2 * out.values.size(1),
         "a gate is as wide as its result");
  const auto kernel = bind_kernel(gpu::glu, activation, input_of(gate_up, /*write_back=*/true), result_of(out, next));
  const Call call{"fused GLU", gate_up, out, next, true, gate_up.values};
  call.run(kernel, [&] { ops::glu(activation, gate_up.values, out); });
}

void glu_backward(Activation activation, const Unfinished& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const Tensor& out, const LoraProduct& next) {
  ensure_alike(dy.values, {out});
  ensure_alike(gate_up, {d_gate_up.values});
  const auto kernel =
      bind_kernel(gpu::glu_backward, activation, input_of(dy), gate_up, result_of(d_gate_up, next), out);
  Call{"fused GLU's gradient", dy, d_gate_up, next, has_aligned_rows(gate_up), out}.run(
      kernel, [&] { ops::glu_backward(activation, dy.values, gate_up, d_gate_up, out); });
}

void rope(const Unfinished& qkv, const Angles& angles, int64_t heads, int64_t head_size) {
  const auto rotation = [&] { return angles.for_kernel(heads, head_size, Direction::Forward); };
  const auto kernel = bind_kernel(gpu::rope, input_of(qkv), rotation, qkv.values);
  Call{"fused RoPE", qkv, qkv.values, {}, turns_whole_heads(angles, head_size)}.run(
      kernel, [&] { ops::rope(qkv.values, angles, heads, head_size, Direction::Forward); });
}

void rope_backward(const Tensor& dq, const Tensor& dk, const Tensor& dv, const Angles& angles, const Operand& d_qkv,
                   const LoraProduct& next) {
  const int64_t heads = dq.size(1) + dk.size(1);
  const int64_t head_size = dq.size(2);
  const std::array parts = {dq.flatten(1), dk.flatten(1), dv.flatten(1)};
  const bool copies = !dq.is_meta() && !dq.is_alias_of(d_qkv.values);
  const bool suits = turns_whole_heads(angles, head_size) && std::ranges::all_of(parts, has_aligned_rows);
  const auto rotation = [&] { return angles.for_kernel(heads, head_size, Direction::Backward); };
  const auto kernel = bind_kernel(gpu::rope_backward, parts[0], parts[1], parts[2], rotation, result_of(d_qkv, next));
  Call{"fused RoPE's gradient", {}, d_qkv, next, suits, {}, copies}.run(kernel, [&] {
    for (int64_t first = 0; const Tensor& part : parts) {
      if (copies) copy(part, narrow(d_qkv.values, 1, first, part.size(1)));
      first += part.size(1);
    }
    ops::rope(d_qkv, angles, heads, head_size, Direction::Backward);
  });
}

}  // namespace finetune::ops::fused
