#include "model/expert_balance.h"

#include <ATen/TensorOperators.h>

namespace finetune {

int64_t ExpertBalance::size(const ModelSetup& setup) {
  return setup.trains ? (setup.architecture.depth() + 1) * setup.architecture.experts().count : 0;
}

ExpertBalance::ExpertBalance(const ModelSetup& setup, Tensor sums, ops::Arena& arena)
    : experts_(setup.architecture.experts()),
      depth_(setup.architecture.depth()),
      coefficient_(setup.router_aux_loss_coef),
      sums_(std::move(sums)) {
  if (!setup.balances_experts()) return;
  slopes_ = arena.take({experts_.count}, at::kFloat);
  ops::clear(slopes_);
}

// The counts add up to k n. So E f / n is E k^2 counts / their sum squared.
void ExpertBalance::set_slopes() const {
  const Tensor total = slopes_.copy_(by_layer(sums_).sum(0)).sum().clamp_min_(1);
  const auto factor = static_cast<double>(experts_.count * experts_.chosen * experts_.chosen);
  slopes_.div_(total).mul_(coefficient_ * loss_scale_ * factor).div_(total);
  sums_.zero_();
}

double ExpertBalance::loss(const Tensor& sums) const {
  if (!slopes_.defined()) return 0;
  const Tensor counts = by_layer(sums).sum(0);
  const double tokens = std::max(counts.sum().item<double>() / static_cast<double>(experts_.chosen), 1.0);
  const auto product = counts.dot(sums.slice(0, -experts_.count)).item<double>();
  return coefficient_ * static_cast<double>(experts_.count) * product / (tokens * tokens);
}

// Each layer is judged by itself, as an expert's index means nothing in another layer.
Json ExpertBalance::metrics(const Tensor& sums) const {
  if (sums.numel() == 0 || !sums.any().item<bool>()) return Json::object();
  const Tensor counts = by_layer(sums).index_select(0, by_layer(sums).any(1).nonzero().flatten());
  Json all = {{"expert_imbalance", (counts.amax(1) / counts.mean(1)).mean().item<double>()},
              {"idle_experts", counts.eq(0).mean(at::kDouble).item<double>()}};
  if (slopes_.defined()) all["router_aux_loss"] = loss(sums) / coefficient_;
  return all;
}

}  // namespace finetune
