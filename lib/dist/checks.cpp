#include "dist/checks.h"

#include <ATen/ops/full.h>

#include <set>

#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "dist/group.h"
#include "dist/outcome.h"

namespace finetune {
namespace {

// "a on rank 0; b on ranks 1, 2", or nothing if all agree.
std::string disagreement(const std::vector<Json>& by_rank, const std::string& name) {
  std::map<std::string, std::vector<int>> holders;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) holders[by_rank[rank].value(name, "nothing")].push_back(rank);
  if (holders.size() == 1) return "";
  std::vector<std::string> parts;
  parts.reserve(holders.size());
  for (const auto& [value, ranks] : holders) parts.push_back(fmt::format("{} on {}", value, name_ranks(ranks)));
  return join(parts, "; ");
}

}  // namespace

double time_all_reduce(Group& group, c10::Device device, int64_t bytes) {
  if (group.size() == 1) return 0;
  const at::Tensor values = at::full({std::max<int64_t>(bytes / 4, 1)}, 1, at::device(device).dtype(at::kFloat));
  // Connections are made on first use, and ranks arrive at different times: neither is the link's speed.
  group.all_reduce(values);
  values[0].item();  // waits for the device
  group.exchange("");

  const Stopwatch stopwatch;
  group.all_reduce(values);
  values[0].item();
  const double seconds = stopwatch.seconds();
  if (!values.eq(group.size() * group.size()).all().item().toBool()) {
    throw MachineError("an all-reduce gave wrong sums: a link between the ranks is broken. See NCCL_DEBUG=INFO.");
  }
  log::info("All-reduce of {} across {} ranks: {:.1f} ms", format_bytes(static_cast<int64_t>(values.nbytes())),
            group.size(), seconds * 1000);
  return seconds;
}

void require_agreement(Group& group, const std::map<std::string, std::string>& values, ExitCode code,
                       const std::string& advice) {
  std::vector<Json> by_rank;
  std::set<std::string> names;
  for (const std::string& message : group.exchange(dump_json(values))) {
    by_rank.push_back(Json::parse(message));
    for (const auto& entry : by_rank.back().items()) names.insert(entry.key());
  }
  std::string lines;
  for (const std::string& name : names) {
    const std::string difference = disagreement(by_rank, name);
    if (!difference.empty()) lines += fmt::format("  {}: {}\n", name, difference);
  }
  if (!lines.empty()) throw Error(code, fmt::format("the ranks differ in\n{}{}", lines, advice));
}

}  // namespace finetune
