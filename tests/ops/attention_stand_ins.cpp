// CPU stand-ins for LibTorch's three GPU attention calls, with their layouts, masks and demands. They check what we
// pass and how we read the results. The backward ones rely on the output and the log-sum-exp that they are given.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <cmath>

#include "ops/operand.h"

namespace {

using at::Tensor;
using finetune::ops::RowRange;

// One row, as float32 [heads, tokens, size].
struct Row {
  Tensor q, k, v;
  double scale;
  bool from_last_key;
  int64_t window;

  Row(const Tensor& query, const Tensor& key, const Tensor& value, double scale, bool from_last_key, int64_t window)
      : q(major(query)),
        k(major(key).repeat_interleave(query.size(1) / key.size(1), 0)),
        v(major(value).repeat_interleave(query.size(1) / key.size(1), 0)),
        scale(scale),
        from_last_key(from_last_key),
        window(window) {}

  static Tensor major(const Tensor& x) { return x.to(at::kFloat).transpose(0, 1); }

  Tensor scores() const {
    const Tensor back =
        at::arange(q.size(1)).unsqueeze(1) + (from_last_key ? k.size(1) - q.size(1) : 0) - at::arange(k.size(1));
    return (q.bmm(k.transpose(1, 2)) * scale).masked_fill((back < 0) | (back >= window), -INFINITY);
  }

  void forward(const Tensor& out, const Tensor& log_sum) const {
    log_sum.copy_(scores().logsumexp(2));
    out.copy_(scores().softmax(2).bmm(v).transpose(0, 1));
  }

  void backward(const Tensor& d_out, const Tensor& out, const Tensor& log_sum,
                const std::array<Tensor, 3>& into) const {
    const Tensor weights = (scores() - log_sum.unsqueeze(2)).exp();
    const Tensor d_scores =
        weights * (major(d_out).bmm(v.transpose(1, 2)) - (major(d_out) * major(out)).sum(2, true)) * scale;
    const auto store = [](const Tensor& target, const Tensor& gradient) {
      target.copy_(gradient.unflatten(0, {target.size(1), -1}).sum(1).transpose(0, 1));
    };
    store(into[0], d_scores.bmm(k));
    store(into[1], d_scores.transpose(1, 2).bmm(q));
    store(into[2], weights.transpose(1, 2).bmm(major(d_out)));
  }
};

// A call's arguments, by their names in the schema.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : schema_(op.schema()), stack_(*stack), values_(std::exchange(*stack, {})) {}

  const c10::IValue& operator[](const char* name) const {
    return values_.at(schema_.argumentIndexWithName(name).value());
  }
  Tensor tensor(const char* name) const { return (*this)[name].toTensor(); }
  double scale() const { return (*this)["scale"].toDouble(); }
  int64_t number(const char* name, int64_t absent) const {
    return (*this)[name].isNone() ? absent : (*this)[name].toInt();
  }
  std::array<Tensor, 3> gradients() const {
    const auto like = [&](const char* name) { return at::empty(tensor(name).sizes(), tensor(name).options()); };
    return {like("query"), like("key"), like("value")};
  }

  // Calls body(index, queries, keys) for each row.
  template <typename Body>
  void for_rows(const char* query_offsets, const char* key_offsets, Body body) const {
    const auto range = [&](const char* name, int64_t row) {
      const auto* offsets = tensor(name).const_data_ptr<int32_t>();
      return RowRange{offsets[row], offsets[row + 1] - offsets[row]};
    };
    for (int64_t row = 0; row + 1 < tensor(query_offsets).numel(); ++row) {
      body(row, range(query_offsets, row), range(key_offsets, row));
    }
  }

  void answer(const std::vector<Tensor>& leading) const {
    for (const c10::Argument& result : schema_.returns()) {
      if (stack_.size() < leading.size()) {
        stack_.emplace_back(leading[stack_.size()]);
      } else {
        stack_.push_back(result.type()->kind() == c10::TypeKind::TensorType ? c10::IValue(at::empty({2})) : 0);
      }
    }
  }

 private:
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  torch::jit::Stack values_;
};

constexpr int64_t kNoWindow = 1 << 30;

// [tokens, heads, size]; the log-sum-exp is [heads, tokens].
void flash(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const bool forward = op.schema().name().ends_with("forward");
  const Tensor q = call.tensor("query");
  const auto gradients = call.gradients();
  const Tensor out = forward ? gradients[0] : call.tensor("out");
  const Tensor log_sum = forward ? at::empty({q.size(1), q.size(0)}) : call.tensor("logsumexp");
  TORCH_CHECK(q.element_size() == 2 && log_sum.is_contiguous() && log_sum.size(1) == q.size(0));
  call.for_rows("cum_seq_q", "cum_seq_k", [&](int64_t, RowRange queries, RowRange keys) {
    TORCH_CHECK(queries.count <= call.number("max_q", 0) && keys.count <= call.number("max_k", 0));
    const Row row(queries(q), keys(call.tensor("key")), keys(call.tensor("value")), call.scale(), true,
                  call.number("window_size_left", kNoWindow) + 1);
    if (forward) return row.forward(queries(out), queries(log_sum.t()).t());
    row.backward(queries(call.tensor("grad_out")), queries(out), queries(log_sum.t()).t(),
                 {queries(gradients[0]), keys(gradients[1]), keys(gradients[2])});
  });
  call.answer(forward ? std::vector{out, log_sum} : std::vector(gradients.begin(), gradients.end()));
}

// [1, tokens, heads, size] with equal heads; the log-sum-exp is [rows, heads, the longest row rounded up to 32].
void efficient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const bool forward = op.schema().name().ends_with("forward");
  const Tensor q = call.tensor("query")[0];
  const auto gradients = call.gradients();
  const Tensor out = forward ? gradients[0] : call.tensor("out");
  const std::vector<int64_t> shape = {call.tensor("cu_seqlens_q").numel() - 1, q.size(1),
                                      finetune::ops::round_up(call.number("max_seqlen_q", 0), 32)};
  const Tensor log_sum = forward ? at::full(shape, INFINITY) : call.tensor("logsumexp");
  TORCH_CHECK(call.tensor("key").size(2) == q.size(1) && log_sum.is_contiguous() && log_sum.sizes() == shape);
  call.for_rows("cu_seqlens_q", "cu_seqlens_k", [&](int64_t index, RowRange queries, RowRange keys) {
    const Row row(queries(q), keys(call.tensor("key")[0]), keys(call.tensor("value")[0]), call.scale(),
                  call.number("custom_mask_type", 0) == 2, call.number("window_size", kNoWindow));
    const Tensor own_sums = log_sum[index].narrow(1, 0, queries.count);
    if (forward) return row.forward(queries(out[0]), own_sums);
    row.backward(queries(call.tensor("grad_out_")[0]), queries(out[0]), own_sums,
                 {queries(gradients[0][0]), keys(gradients[1][0]), keys(gradients[2][0])});
  });
  call.answer(forward ? std::vector{out, log_sum} : std::vector(gradients.begin(), gradients.end()));
}

// [rows, heads, tokens, size]; the log-sum-exp is [rows, heads, tokens, 1].
void cudnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const bool forward = !op.schema().name().ends_with("backward");
  const Tensor q = call.tensor("query");
  const auto gradients = call.gradients();
  const Tensor out = forward ? gradients[0] : call.tensor("out");
  const Tensor log_sum = forward ? at::empty({q.size(0), q.size(1), q.size(2), 1}) : call.tensor("logsumexp");
  TORCH_CHECK(q.element_size() == 2 && log_sum.is_contiguous() && log_sum.dim() == 4);
  for (int64_t index = 0; index < q.size(0); ++index) {
    const auto own = [&](const Tensor& x) { return x[index].transpose(0, 1); };
    const Row row(own(q), own(call.tensor("key")), own(call.tensor("value")), call.scale(), false, kNoWindow);
    if (forward) {
      row.forward(own(out), log_sum[index].squeeze(2));
    } else {
      row.backward(own(call.tensor("grad_out")), own(out), log_sum[index].squeeze(2),
                   {own(gradients[0]), own(gradients[1]), own(gradients[2])});
    }
  }
  call.answer(forward ? std::vector{out, log_sum} : std::vector(gradients.begin(), gradients.end()));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  using torch::CppFunction;
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<flash>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<flash>());
  library.impl("_efficient_attention_forward", CppFunction::makeFromBoxedFunction<efficient>());
  library.impl("_efficient_attention_backward", CppFunction::makeFromBoxedFunction<efficient>());
  library.impl("_scaled_dot_product_cudnn_attention", CppFunction::makeFromBoxedFunction<cudnn>());
  library.impl("_scaled_dot_product_cudnn_attention_backward", CppFunction::makeFromBoxedFunction<cudnn>());
}
