// The results of flash, memory-efficient and cuDNN attention, each with its own layouts and masks.
#include "attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <cmath>

#include "simulator.h"

namespace simulated {
namespace {

using at::Tensor;

class Attention {
 public:
  explicit Attention(const AttentionCall& call)
      : call_(call),
        library_(attention_library(call.schema.name())),
        backward_(call.schema.name().ends_with("backward")) {
    if (library_ == "cudnn") return;
    query_offsets_ = argument(library_ == "flash" ? "cum_seq_q" : "cu_seqlens_q").toTensor();
    key_offsets_ = argument(library_ == "flash" ? "cum_seq_k" : "cu_seqlens_k").toTensor();
  }

  void run() const {
    const int64_t rows = library_ == "cudnn" ? argument("query").toTensor().size(0) : query_offsets_.numel() - 1;
    for (int64_t row = 0; row < rows; ++row) run_row(row);
  }

 private:
  c10::IValue argument(const char* name) const { return call_.arguments.at(*call_.schema.argumentIndexWithName(name)); }

  // One row of a tensor of queries or keys, as [heads, tokens, head size].
  Tensor row_of(const c10::IValue& value, const Tensor& offsets, int64_t row) const {
    const Tensor& all = value.toTensor();
    if (library_ == "cudnn") return all[row];
    const Tensor tokens = library_ == "flash" ? all : all[0];
    return tokens.slice(0, offsets[row].item<int>(), offsets[row + 1].item<int>()).transpose(0, 1);
  }

  // [heads, queries]. Flash has [heads, all queries], and the others [rows, heads, padded queries].
  Tensor log_sum_of(int64_t row, int64_t queries) const {
    const Tensor all = (backward_ ? argument("logsumexp") : call_.results[1]).toTensor();
    if (library_ == "flash") return all.narrow(1, query_offsets_[row].item<int>(), queries);
    return all[row].flatten(1).narrow(1, 0, queries);
  }

  // bool [queries, keys]
  Tensor hidden_keys(int64_t queries, int64_t keys) const {
    const Tensor behind = at::arange(queries).unsqueeze(1) - at::arange(keys);  // from the top left
    const Tensor nothing = behind.ne(behind);
    if (library_ == "cudnn") return argument("is_causal").toBool() ? behind < 0 : nothing;
    if (library_ == "flash") {  // aligned to the bottom right; a window is counted in keys to the left
      const Tensor distance = behind + (keys - queries);
      const c10::IValue left = argument("window_size_left");
      return (argument("is_causal").toBool() ? distance < 0 : nothing) |
             (left.isNone() ? nothing : distance > left.toInt());
    }
    const int64_t mask = argument("custom_mask_type").toInt();  // none, from the top left, from the bottom right
    const Tensor distance = behind + (mask == 2 ? keys - queries : 0);
    const c10::IValue window = argument("window_size");
    // The backward kernel leaves the shift out of its window (kernel_backward.h), and so sees too many keys.
    return (mask != 0 ? distance < 0 : nothing) |
           (window.isNone() ? nothing : (backward_ ? behind : distance) >= window.toInt());
  }

  void run_row(int64_t row) const {
    const auto queries_of = [&](const c10::IValue& value) { return row_of(value, query_offsets_, row); };
    const auto keys_of = [&](const c10::IValue& value) { return row_of(value, key_offsets_, row); };
    const Tensor q = queries_of(argument("query")).to(at::kFloat);
    const int64_t group = q.size(0) / keys_of(argument("key")).size(0);
    const Tensor k = keys_of(argument("key")).to(at::kFloat).repeat_interleave(group, 0);
    const Tensor v = keys_of(argument("value")).to(at::kFloat).repeat_interleave(group, 0);
    check_longest(q.size(1), k.size(1));
    const double scale = argument("scale").toDouble();
    const Tensor scores = q.bmm(k.mT()).mul_(scale).masked_fill_(hidden_keys(q.size(1), k.size(1)), -INFINITY);
    const Tensor log_sum = log_sum_of(row, q.size(1));
    // The weights and their gradients are rounded to the stored type, for the tensor cores.
    const auto rounded = [&](const Tensor& values) {
      return values.to(argument("query").toTensor().scalar_type()).to(at::kFloat);
    };
    if (!backward_) {
      log_sum.copy_(scores.logsumexp(2));
      queries_of(call_.results[0]).copy_(rounded(scores.softmax(2)).bmm(v));
      return;
    }
    const Tensor weights = (scores - log_sum.unsqueeze(2)).exp_();
    const Tensor d_out = queries_of(call_.arguments[0]).to(at::kFloat);
    const Tensor delta = (d_out * queries_of(argument("out"))).sum(2, /*keepdim=*/true);
    const Tensor d_scores = rounded(weights * (d_out.bmm(v.mT()) - delta) * (has_fault(library_) ? 0.9 : 1) * scale);
    queries_of(call_.results[0]).copy_(d_scores.bmm(k));
    keys_of(call_.results[1]).copy_(d_scores.mT().bmm(q).unflatten(0, {-1, group}).sum(1));
    keys_of(call_.results[2]).copy_(rounded(weights).mT().bmm(d_out).unflatten(0, {-1, group}).sum(1));
  }

  // The grid is sized by the longest row that the caller names, so a longer one would be left unfinished.
  void check_longest(int64_t queries, int64_t keys) const {
    if (library_ == "cudnn") return;
    const bool flash = library_ == "flash";
    if (queries <= argument(flash ? "max_q" : "max_seqlen_q").toInt() &&
        keys <= argument(flash ? "max_k" : "max_seqlen_k").toInt())
      return;
    violation(library_ + " attention: a row is longer than the longest");
  }

  const AttentionCall& call_;
  std::string library_;
  bool backward_;
  Tensor query_offsets_;
  Tensor key_offsets_;
};

}  // namespace

std::string attention_library(const std::string& op) {
  for (const char* library : {"flash", "efficient", "cudnn"}) {
    if (op.find(std::string(library) + "_attention") != std::string::npos) return library;
  }
  return "";
}

void compute(const AttentionCall& call) { Attention(call).run(); }

}  // namespace simulated
