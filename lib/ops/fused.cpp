#include "ops/fused.h"

#include <bit>

#include "kernels/cast.h"
#include "kernels/fused.h"
#include "kernels/fused_glu.h"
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
      result.groups[result.count++] = {
          {static_cast<int>(module.first_lora_rank + ranks.first), static_cast<int>(ranks.count)},
          lora.dropout.of(module).for_kernel(),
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
  bool suits;                         // whether the op's own conditions for its kernel hold
  Tensor other_output{};              // may be undefined
  bool copies = false;                // the kernel saves a copy, and so is useful even without an adapter
  std::array<Tensor, 3> gradients{};  // that the op adds to; may be undefined

  // `plain` is the op by itself, and `last` whatever else follows it.
  void run(const Kernel& kernel, const std::function<void()>& plain, const std::function<void()>& last = {}) const {
    choose(kernel, [&] {
      ops::finish(in);
      plain();
      multiply(out.values, next);
      if (last) last();
    });
  }

  void choose(const Kernel& kernel, const std::function<void()>& separately) const {
    const auto together = [&] {
      dispatch(name().c_str(),
               {out.values, out.fp8, out.scales, next.result, other_output, gradients[0], gradients[1], gradients[2]},
               kernel, {}, [&] {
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
    const std::string kind = fmt::format(
        "{} {}x{} {} {} {} {} {} {}", name(), std::bit_ceil(static_cast<uint64_t>(tokens)), out.values.size(1),
        count_groups(in.term.lora), count_groups(next.lora), out.fp8.defined() || in.row_scales.defined(),
        in.term.lora.dropout.probability + next.lora.dropout.probability > 0, copies, other_output.defined());
    if (choices.policy == Policy::Measure && !choices.faster.contains(kind)) {
      const std::vector<double> seconds = seconds_on_gpu(out.values.device(), {together, separately});
      choices.faster[kind] = seconds[0] < seconds[1];
    }
    const auto known = choices.faster.find(kind);
    return known != choices.faster.end() ? known->second : tokens >= kTokensThatFillAGpu;
  }
};

// The module of a gate-and-up projection that covers one whole half; or null.
const LoraModule* module_of_half(std::span<const LoraModule> modules, int64_t half, int64_t inner) {
  const auto found = std::ranges::find_if(modules, [&](const LoraModule& module) {
    return module.first_out <= half * inner && module.first_out + module.out() >= (half + 1) * inner;
  });
  return found != modules.end() ? &*found : nullptr;
}

// LoRA's work on both sides of the activation, as the kernels of fused_glu.h take it. Any tensor may be undefined.
struct GluAdapter {
  std::span<const LoraModule> gate_up;
  Tensor b;
  Tensor u;
  DroppedModules down;
  Tensor a;
  Tensor du;
  const GluGradients* gradients = nullptr;  // in the backward pass; the modules are then the gradients' own

  int64_t largest_rank() const {
    int64_t largest = 0;
    for (const auto modules : {gate_up, down.modules}) {
      for (const LoraModule& module : modules) largest = std::max(largest, module.lora_rank());
    }
    return largest;
  }

  bool suits_kernel(int64_t inner) const {
    const auto is_whole = [&](const LoraModule& module) {
      return module.lora_rank() % 4 == 0 && module.first_out % inner == 0 && module.out() % inner == 0;
    };
    const auto has_runs_of_four = [](const Tensor& thin) {
      return !thin.defined() || (thin.stride(0) % 4 == 0 && thin.storage_offset() % 4 == 0);
    };
    return largest_rank() <= gpu::kMostGluRanks && std::ranges::all_of(gate_up, is_whole) && down.modules.size() <= 1 &&
           (down.modules.empty() || down.modules[0].lora_rank() % 4 == 0) && has_runs_of_four(u) &&
           has_runs_of_four(du);
  }

  // Calls body(the kernel's partial sums), which are undefined if the kernel cannot run. A dry run cannot know whether
  // the self-check will choose the kernel, so the space is taken in either case.
  template <typename Body>
  void with_partials(const Tensor& values, const Unfinished& in, Arena* scratch, const Body& body) const {
    const int64_t inner = values.size(1) / 2;
    const bool has_work = largest_rank() > 0 || in.row_scales.defined();
    if (scratch == nullptr || values.element_size() != 2 || !has_work || !suits_kernel(inner)) return body(Tensor());
    const Arena::Scope scope(*scratch);
    body(scratch->take({gpu::count_glu_partials(values.size(0), inner, largest_rank(), gradients != nullptr)},
                       at::kFloat));
  }

  gpu::Glu for_kernel(Activation activation, const Tensor& values, const Tensor& row_scales, const Tensor& product,
                      const Tensor& partials) const {
    const int64_t inner = values.size(1) / 2;
    gpu::Glu glu{.activation = activation,
                 .gate_up = matrix(values),
                 .row_scales = raw(row_scales),
                 .product = matrix(product),
                 .partials = raw(partials)};
    const auto describe = [&](const LoraModule& module, const Tensor& factor, const Tensor& thin) {
      return gpu::GluModule{static_cast<int>(module.first_lora_rank), static_cast<int>(module.lora_rank()),
                            matrix(factor), matrix(thin)};
    };
    for (const int half : {gpu::Glu::kGate, gpu::Glu::kUp}) {
      const LoraModule* module = module_of_half(gate_up, half, inner);
      if (module == nullptr) continue;
      gpu::GluModule& own = glu.modules[half] = describe(*module, RowRange{half * inner, inner}(as_placed(b)), u);
      if (gradients == nullptr) continue;
      own.gradient = raw(module->b.narrow(0, (half * inner) - module->first_out, inner));
      own.scale = static_cast<float>(module->scale);
    }
    if (down.modules.empty()) return glu;
    glu.mask = down.dropout.of(down.modules[0]).for_kernel();
    gpu::GluModule& own = glu.modules[gpu::Glu::kDown] = describe(down.modules[0], as_placed(a), du);
    if (gradients != nullptr) own.gradient = raw(gradients->down.sum);
    own.scale = 1;
    return glu;
  }
};

// A row's FP8 scale depends on the whole row, which no block of those kernels has.
void cast_after_kernel(const Operand& out, kernels::Stream stream) {
  if (out.fp8.defined()) kernels::cast_to_fp8(raw(out.values), raw(out), stream);
}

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

void finish(const Unfinished& result, const Tensor& residual) {
  const bool backward = result.term.right.defined() && result.term.right.stride(1) == 1;
  const auto kernel = bind_kernel(gpu::finish, input_of(result), backward, residual);
  Call{"fused addition", result, result.values, {}, has_aligned_rows(residual)}.choose(
      kernel, [&] { ops::finish(result, residual); });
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

void glu(Activation activation, const Unfinished& gate_up, const Operand& out, const LoraProduct& next,
         Arena* scratch) {
  ensure(gate_up.values.size(0) == out.values.size(0) && gate_up.values.size(1) == 2 * out.values.size(1),
         "a gate is as wide as its result");
  const GluAdapter adapter{gate_up.term.lora.modules, gate_up.term.right, gate_up.term.left, next.lora, next.right};
  adapter.with_partials(gate_up.values, gate_up, scratch, [&](const Tensor& partials) {
    const auto kernel = [&](kernels::Stream stream) {
      gpu::glu(adapter.for_kernel(activation, gate_up.values, gate_up.row_scales, next.result, partials),
               raw(out.values), stream);
      cast_after_kernel(out, stream);
    };
    const Call call{"fused GLU", gate_up, out, next, partials.defined(), gate_up.values};
    call.run(kernel, [&] { ops::glu(activation, gate_up.values, out); });
  });
}

void glu_backward(Activation activation, const Unfinished& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const LoraProduct& next, const GluGradients& gradients, Arena* scratch) {
  const AGradient& da = gradients.down;
  const BGradient& db = gradients.gate_up;
  const Tensor& activated = gradients.activated;
  ensure_alike(dy.values, {activated});
  ensure_alike(gate_up, {d_gate_up.values});
  const GluAdapter adapter{db.modules, next.right, db.u, da.lora, dy.term.right, da.du, &gradients};
  adapter.with_partials(gate_up, dy, scratch, [&](const Tensor& partials) {
    const auto kernel = [&](kernels::Stream stream) {
      gpu::glu_backward(adapter.for_kernel(activation, gate_up, dy.row_scales, next.result, partials), raw(dy.values),
                        raw(d_gate_up.values), stream);
      cast_after_kernel(d_gate_up, stream);
    };
    Call call{"fused GLU's gradient", dy, d_gate_up, next, partials.defined() && has_aligned_rows(gate_up)};
    call.gradients[0] = da.sum;
    for (size_t i = 0; i < db.modules.size(); ++i) call.gradients.at(1 + i) = db.modules[i].b;
    const Tensor recomputed = gradients.was_kept || da.lora.modules.empty() ? Tensor() : activated;
    call.run(
        kernel, [&] { ops::glu_backward(activation, dy.values, gate_up, d_gate_up, recomputed); },
        [&] {
          add_gradient(activated, da);
          add_gradient(d_gate_up.values, db);
        });
  });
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
