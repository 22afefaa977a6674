#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "dist/group.h"
#include "dist/protocol.h"

namespace finetune {
namespace {

void require_equal(const at::Tensor& actual, const at::Tensor& expected, const char* fault) {
  if (actual.eq(expected).all().item().toBool()) return;
  throw MachineError("{}: a link between the ranks is broken. See NCCL_DEBUG=INFO.", fault);
}

// Values that differ by position and by rank, so that a piece that is lost or misplaced shows.
at::Tensor pattern(int rank, int64_t bytes, c10::Device device) {
  return at::arange(std::max<int64_t>(bytes / 4, 1), at::device(device).dtype(at::kInt)).add_(rank + 1);
}

}  // namespace

double time_all_reduce(Group& group, c10::Device device, int64_t bytes) {
  if (group.size() == 1) return 0;
  const at::Tensor values = at::full({std::max<int64_t>(bytes / 4, 1)}, 1, at::device(device).dtype(at::kFloat));
  // Connections are made on first use, and ranks arrive at different times: neither is the link's speed.
  group.all_reduce(values);
  values[0].item();  // waits for the device
  group.barrier();

  const Stopwatch stopwatch;
  group.all_reduce(values);
  values[0].item();
  const double seconds = stopwatch.seconds();
  require_equal(values, values.new_full({}, group.size() * group.size()), "an all-reduce gave wrong sums");
  log::info("All-reduce of {} across {} ranks: {:.1f} ms", format_bytes(static_cast<int64_t>(values.nbytes())),
            group.size(), seconds * 1000);
  return seconds;
}

double time_all_gather(Group& group, c10::Device device, int64_t bytes) {
  if (group.size() == 1) return 0;
  const at::Tensor part = pattern(group.rank(), bytes / group.size(), device);
  const at::Tensor whole = at::zeros({group.size(), part.numel()}, part.options());
  double seconds = 0;
  for (int round = 0; round < 2; ++round) {  // the first round makes the connections
    group.barrier();
    const Stopwatch stopwatch;
    group.all_gather(whole.view(at::kByte), part.view(at::kByte))();
    whole[0][0].item();
    seconds = stopwatch.seconds();
  }
  for (int rank = 0; rank < group.size(); ++rank) {
    require_equal(whole[rank], pattern(rank, bytes / group.size(), device), "an all-gather gave wrong values");
  }
  return seconds;
}

void check_neighbours(Group& group, c10::Device device, int64_t bytes) {
  std::vector<std::pair<int, int>> pairs;
  for (int rank = 1; rank < group.size(); ++rank) pairs.emplace_back(rank - 1, rank);
  if (pairs.empty()) return;
  group.connect(pairs);
  const at::Tensor own = pattern(group.rank(), bytes, device);
  for (const auto& [first, second] : pairs) {
    for (const auto& [from, to] : {std::pair(first, second), std::pair(second, first)}) {
      if (group.rank() == from) group.send(own, to)();
      if (group.rank() != to) continue;
      const at::Tensor received = at::zeros(own.sizes(), own.options());
      group.receive(received, from)();
      require_equal(received, pattern(from, bytes, device), "a transfer gave wrong values");
    }
  }
}

void check_all_reduces(Group& group, c10::Device device, int64_t most_bytes) {
  for (int64_t bytes = most_bytes; bytes >= 16 && group.size() > 1; bytes /= 64) {
    const at::ScalarType dtype = bytes < 1024 ? at::kDouble : at::kFloat;  // an evaluation's few sums are doubles
    const at::Tensor values = at::full({bytes / 4}, group.rank() + 1, at::device(device).dtype(dtype));
    group.all_reduce(values);
    require_equal(values, values.new_full({}, group.size() * (group.size() + 1) / 2), "an all-reduce gave wrong sums");
  }
}

void require_agreement(Group& group, const std::map<std::string, std::string>& values, ExitCode code,
                       const std::string& advice) {
  const auto by_rank = group.gather(values);
  std::set<std::string> names;
  for (const auto& given : by_rank) {
    for (const auto& [name, value] : given) names.insert(name);
  }
  std::string lines;  // such as "data: a on rank 0; b on ranks 1, 2"
  for (const std::string& name : names) {
    std::map<std::string, std::vector<int>> holders;
    for (int rank = 0; rank < group.size(); ++rank)
      holders[by_rank[rank].contains(name) ? by_rank[rank].at(name) : "nothing"].push_back(rank);
    std::vector<std::string> parts;
    for (const auto& [value, ranks] : holders) parts.push_back(fmt::format("{} on {}", value, name_ranks(ranks)));
    if (parts.size() > 1) lines += fmt::format("  {}: {}\n", name, join(parts, "; "));
  }
  if (!lines.empty()) throw Error(code, fmt::format("the ranks differ in\n{}{}", lines, advice));
}

}  // namespace finetune
