// A stand-in for the trainer: dist_worker SCENARIO [NAME=VALUE]... It prints events as lines of JSON.

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <unistd.h>

#include <cmath>
#include <iostream>
#include <thread>

#include "base/json.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"
#include "dist/group.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "telemetry/metrics_server.h"
#include "telemetry/nvml.h"

namespace finetune {
namespace {

Variables settings;

std::optional<std::string> text(const char* name) {
  return settings.contains(name) ? std::optional(settings[name]) : std::nullopt;
}

std::optional<int> number(const char* name) {
  return settings.contains(name) ? std::optional(std::stoi(settings[name])) : std::nullopt;
}

void emit(const char* event, OrderedJson fields) {
  fields["event"] = event;
  std::cout << dump_json(fields) + "\n" << std::flush;
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

// Of so many magnitudes that the order of a sum shows in its bits.
at::Tensor sample(int64_t count, int seed) {
  const at::Tensor angles = at::arange(count, at::kFloat) + seed;
  return angles.sin() * std::pow(7.0, seed % 5);
}

void check_collectives(Group& group, at::Device device, int64_t count) {
  std::vector<at::Tensor> inputs{sample(count, 0)};
  at::Tensor sum = inputs[0];
  for (int rank = 1; rank < group.size(); ++rank) sum = sum + inputs.emplace_back(sample(count, rank));
  const at::Tensor own = inputs[group.rank()].to(device).clone();

  const at::Tensor whole = at::empty({count * group.size() * 4}, at::device(device).dtype(at::kByte));
  group.all_gather(whole, own.view(at::kByte))();
  ensure(whole.cpu().view(at::kFloat).equal(at::cat(inputs)), "all_gather gives every part in order");
  group.all_reduce(own);
  ensure(own.cpu().equal(sum), "all_reduce gives the sum in rank order");
}

struct Reading {
  int64_t rank = -1;
  uint64_t seed = 0;
  std::vector<double> values;
  std::map<std::string, bool> flags;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reading, rank, seed, values, flags)

void check_typed_messages(Group& group) {
  const auto reading_of = [](int rank) {
    return Reading{rank, UINT64_MAX - rank, {0.1 * rank, NAN, -INFINITY, -0.0, 5e-324}, {{"odd", rank % 2 == 1}}};
  };
  const auto is_of = [&](const Reading& reading, int rank) {
    const Reading sent = reading_of(rank);
    const auto same = [](double a, double b) {
      return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
    };
    return reading.rank == rank && reading.seed == sent.seed && reading.flags == sent.flags &&
           std::ranges::equal(reading.values, sent.values, same);
  };
  const std::vector<Reading> all = group.gather(reading_of(group.rank()));
  ensure(std::ssize(all) == group.size(), "gather gives a value a rank");
  for (int rank = 0; rank < group.size(); ++rank) ensure(is_of(all[rank], rank), "gather keeps every field");
  ensure(is_of(group.broadcast(reading_of(group.rank())), 0), "broadcast gives rank 0's value");
  ensure(!group.any(false), "any is false when no rank says true");
  for (int rank = 0; rank < group.size(); ++rank) ensure(group.any(group.rank() == rank), "one rank makes any true");
}

void check_exchange(Group& group) {
  const auto message = [](int rank) {
    return rank == 1 ? "" : std::string("3:\0\xff", 4) + std::string(5 << 20, 'a' + rank);
  };
  const std::vector<std::string> messages = group.gather(message(group.rank()));
  ensure(std::ssize(messages) == group.size(), "exchange gives a message a rank");
  for (int rank = 0; rank < group.size(); ++rank) ensure(messages[rank] == message(rank), "exchange keeps the bytes");
}

// One forward, one backward, in the order of the pipeline's transfers: a gradient's receive is posted before the
// forward pass that precedes it. Every stage adds 1 both ways.
void check_pipeline(Group& group, at::Device device) {
  constexpr int kMicroBatches = 5;
  const int stage = group.rank();
  const int last = group.size() - 1;
  const auto filled = [&](int value) { return at::full({1 << 18}, value, at::device(device).dtype(at::kInt)); };
  std::vector<Group::Wait> sends;
  const auto post = [&](int from, int expected) -> Group::Wait {
    if (from < 0 || from > last) return [] {};
    const at::Tensor received = filled(-1);
    return [=, wait = group.receive(received, from)] {
      wait();
      ensure(received.equal(filled(expected)), "transfers arrive in order");
    };
  };
  for (int step = 0; step < kMicroBatches + last - stage; ++step) {
    const int micro_batch = step - (last - stage);
    const int gradient = 100 * micro_batch + 2 * last - stage;
    if (step < kMicroBatches) post(stage - 1, 100 * step + stage)();
    const Group::Wait receive_gradient = post(micro_batch >= 0 ? stage + 1 : -1, gradient);
    if (step < kMicroBatches && stage < last) sends.push_back(group.send(filled(100 * step + stage + 1), stage + 1));
    receive_gradient();
    if (micro_batch >= 0 && stage > 0) sends.push_back(group.send(filled(gradient + 1), stage - 1));
  }
  for (const Group::Wait& wait : sends) wait();
}

void check_waits_in_any_order(Group& group, at::Device device) {
  const int last = group.size() - 1;
  const auto tensor = [&](int seed) { return sample(3 << 20, seed).to(device); };
  if (group.rank() == 0) {
    for (const int seed : {1, 2}) group.send(tensor(seed), last)();
  } else if (group.rank() == last) {
    const std::vector received{tensor(0), tensor(0)};
    const Group::Wait first = group.receive(received[0], 0);
    group.receive(received[1], 0)();
    first();
    ensure(received[0].equal(tensor(1)) && received[1].equal(tensor(2)), "receives fill in the order of posting");
  }
}

void collectives(Group& group, at::Device device) {
  time_all_reduce(group, device, 1 << 20);
  // The largest gives two ranks slices of over 8 MiB, and the one before it slices of just one chunk.
  for (const int64_t count : {1, 2, 1001, 2 << 20, (4 << 20) + 3}) check_collectives(group, device, count);
  check_exchange(group);
  check_typed_messages(group);
  require_agreement(group, {{"config", "same"}}, ExitCode::BadConfig);
  if (group.size() == 1) return;
  std::vector<std::pair<int, int>> ring(group.size());
  for (int rank = 0; rank < group.size(); ++rank) ring[rank] = {rank, (rank + 1) % group.size()};
  group.connect(ring);
  check_pipeline(group, device);
  check_waits_in_any_order(group, device);
}

// A gather that is still under way when the other group's turn comes.
void alternate_groups(const World& world, Group& group, at::Device device) {
  const auto replica = join_subgroup(world, device, 2);
  check_collectives(*replica, device, 1001);
  check_neighbours(*replica, device, 64);
  const at::Tensor whole = at::empty({2}, device);
  const Group::Wait wait = replica->all_gather(whole, at::full({1}, world.rank, whole.options()));
  check_collectives(group, device, 3);
  wait();
  ensure(whole[replica->rank()].item().toInt() == world.rank && whole[1].item().toInt() == (world.rank | 1),
         "a subgroup has consecutive ranks");
}

void traffic(Group& group) {
  const at::Tensor values = at::full({1 << 18}, 0.0);
  const int64_t before = peak_resident_memory();
  for (int step = 0; step < 150; ++step) group.all_reduce(values);
  emit("memory", {{"growth", peak_resident_memory() - before}});
}

void misbehave(const World& world, const std::string& fault) {
  if (fault == "kill") raise(SIGKILL);
  if (fault == "config") throw ConfigError("a bad setting");
  if (fault == "input") throw InputError("a bad row");
  if (fault == "disk") throw MachineError("a full disk");
  if (fault == "diverged") throw DivergedError("a loss of nan");
  if (fault == "memory") at::empty({int64_t{1} << 58});
  if (fault == "bug") ensure(false, "two and two make four");
  if (fault == "hang") sleep_seconds(1000);
  if (fault == "download") {
    const StallTimeoutPause pause(world);
    sleep_seconds(world.stall_timeout + 1.5);
  }
}

// Takes steps until a stop, or `updates` of them; rank `faulty` has its `fault` in the first `attempts` attempts.
int train(const World& world, Group& group, at::Device device) {
  const bool faulty = world.rank == number("faulty") && world.restart_count < number("attempts").value_or(1);
  if (text("fault") == "differ") {
    Variables hashes{{"config", "c0"}, {"data", faulty ? "d1" : "d0"}};
    if (faulty) hashes["model"] = "m1";
    require_agreement(group, hashes, ExitCode::BadInput);
  }
  const auto replica = join_subgroup(world, device, number("replica_ranks").value_or(1));
  if (!number("loading")) arm_stop();
  group.barrier();
  emit("ready", {{"rank", world.rank}, {"pid", getpid()}});
  if (number("loading") || number("computing")) sleep_seconds(1000);
  if (faulty && text("fault") == "return") return 0;
  if (faulty) misbehave(world, text("fault").value_or(""));
  if (number("chain")) {  // each rank waits for the next
    group.connect({{0, 1}, {1, 2}});
    group.receive(at::empty({1}), world.rank + 1)();
  }

  for (int update = 0; update != number("updates"); ++update) {
    const at::Tensor stops = at::full({1}, stop_signal() != 0 ? 1 : 0, at::device(device).dtype(at::kInt));
    for (int round = 0; round <= world.rank / replica->size(); ++round) replica->barrier();  // each at its own pace
    group.all_reduce(stops);
    if (stops.item().toInt() == world.size) {
      emit("saving", {{"rank", world.rank}});
      sleep_seconds(number("save_ms").value_or(0) / 1000.0);
      if (world.rank == 0 && number("save_fails")) throw MachineError("a full disk");
      emit("saved", {{"rank", world.rank}});
      return exit_code_for_signal(stop_signal());
    }
    sleep_seconds(0.02);
  }
  return 0;
}

int run_scenario(const std::string& scenario, const World& world) {
  emit("world", {{"rank", world.rank},
                 {"size", world.size},
                 {"local_rank", world.local_rank},
                 {"node", world.node},
                 {"restart_count", world.restart_count},
                 {"threads", at::get_num_threads()},
                 {"note", environment("TEST_NOTE").value_or("")}});
  const at::Device device(text("device").value_or("cpu"));
  const auto group = join_group(world, device);
  if (scenario == "train") return train(world, *group, device);
  if (scenario == "collectives") collectives(*group, device);
  if (scenario == "subgroups") alternate_groups(world, *group, device);
  if (scenario == "traffic") traffic(*group);
  emit("done", {{"rank", world.rank}});
  return 0;
}

int serve_metrics() {
  MetricsServer server(settings["endpoint"]);
  server.set("loss", "The last\nloss.", 9);
  server.set("loss", "The last\nloss.", 1.25);
  for (const char* status : {"200", "404", "200"}) server.increment("replies_total", "Replies.", {{"status", status}});
  server.set("odd", "Odd values.", NAN, {{"name", "a\"b\\c\n"}, {"rank", "0"}});
  server.set("odd", "Odd values.", -INFINITY, {{"rank", "1"}});
  emit("ready", {{"port", server.port()}});
  sleep_seconds(1000);
  return 0;
}

int query_gpus() {
  for (const std::string& id : split(settings["ids"], ',')) {
    const auto usage = gpu_usage(id == "first" ? gpu_uuid(0) : id);
    const auto figures = [&] {
      return OrderedJson{usage->utilization_percent.value_or(-1), usage->memory_used, usage->memory_total};
    };
    emit("gpu", {{"usage", usage ? figures() : OrderedJson()}});
  }
  return 0;
}

int run(const std::vector<std::string>& arguments) {
  for (size_t index = 2; index < arguments.size(); ++index) {
    const std::vector<std::string> pair = split(arguments[index], '=');
    settings[pair.at(0)] = pair.at(1);
  }
  const std::string& scenario = arguments.at(1);
  if (scenario == "metrics") return serve_metrics();
  if (scenario == "gpus") return query_gpus();

  const LaunchOptions options{.nproc = number("nproc"),
                              .nnodes = number("nnodes"),
                              .node_rank = number("node_rank"),
                              .master_addr = text("master_addr"),
                              .master_port = number("master_port"),
                              .max_restarts = number("max_restarts"),
                              .stall_timeout = static_cast<double>(number("stall_timeout").value_or(60))};
  const auto body = [&](const World& world) { return run_scenario(scenario, world); };
  if (const auto world = given_world(options)) return run_rank(*world, body);
  const Layout layout = plan_layout(options, 1);
  return layout.needs_launcher() ? launch(layout, arguments, {{"TEST_NOTE", "from the launcher"}})
                                 : run_rank(World{}, body);
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  try {
    return finetune::run({argv, argv + argc});
  } catch (const finetune::Error& error) {
    finetune::log::write(finetune::log::Level::Error, error.what());
    return static_cast<int>(error.code());
  }
}
