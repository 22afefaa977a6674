#include "dist/monitor.h"

#include <c10/util/Logging.h>
#include <fcntl.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "dist/rank.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr std::chrono::seconds kConnectTimeout{60};
constexpr std::chrono::days kForever{24};  // the most milliseconds that fit an int
constexpr const char* kSupervisorPortKey = "finetune/hub_port";
// How long a rank waits for the supervisor's verdict before giving its own. The supervisor knows better which rank is
// missing, or failed first.
constexpr double kVerdictSeconds = 2;

}  // namespace

std::shared_ptr<c10d::TCPStore> open_store(const std::string& address, int port, const Descriptor& listener) {
  // Otherwise every rank that loses the store prints a stack trace as a warning.
  if (!environment("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_ERROR;
  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(port),
                                .isServer = static_cast<bool>(listener),
                                .waitWorkers = false,
                                .timeout = kConnectTimeout};
  if (listener) options.masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0);  // the server closes this copy
  auto store = std::make_shared<c10d::TCPStore>(address, options);
  store->setTimeout(kForever);
  return store;
}

Descriptor listen_for_ranks(const std::string& master_address, int port) {
  const std::optional<std::string> own = own_address(master_address);
  const std::vector<std::string> every_interface = {"::", "0.0.0.0"};  // a machine may lack IPv6
  return listen_on(own ? std::vector{*own} : every_interface, port, "--master_port");
}

std::string address_of_rank_0(const World& world) {
  return world.rank == 0 ? own_address(world.master.address).value_or(kLoopback) : world.master.address;
}

void report(const Outcome& outcome, bool speaker) {
  if (const auto file = integer_variable(kReportVariable)) {
    const std::string line = encode({.kind = Message::Kind::End, .outcome = outcome});
    if (pwrite(*file, line.data(), line.size(), 0) == std::ssize(line)) return;
  }
  if (speaker) show(outcome);
}

Monitor::Monitor(World world) : world_(std::move(world)) {
  welcome_ = join_supervisor(world_.rank == 0 ? start_servers() : world_.master.port);
  if (welcome_.kind == Message::Kind::End) leave(welcome_.outcome, 0);
  defer_signal_exit(true);
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

// Returns the supervisor's port.
int Monitor::start_servers() {
  const MasterAddress& master = world_.master;
  if (!own_address(master.address)) {
    log::warning(
        "{} is not an address of this machine, so rank 0 listens on every interface. To listen on one, give its "
        "address as --master_addr.",
        master.address);
  }
  const auto inherited = integer_variable(kListenerVariable);
  Descriptor listener =
      inherited ? Descriptor(*inherited) : listen_for_ranks(master.address, master.agent_store ? 0 : master.port);
  const Descriptor store_listener = listen_for_ranks(master.address, 0);
  const int port = local_port(listener);
  store_server_ = open_store(address_of_rank_0(world_), local_port(store_listener), store_listener);
  supervisor_ = start_supervisor(std::move(listener), world_, local_port(store_listener));
  return port;
}

// Returns the supervisor's answer: Welcome or End.
Message Monitor::join_supervisor(int port) {
  const MasterAddress& master = world_.master;
  // torchrun's store outlives restarts, so the port in that store may be stale, and is read again before each try.
  const auto agent = master.agent_store ? open_store(master.address, master.port) : nullptr;
  if (agent && world_.rank == 0) agent->Store::set(kSupervisorPortKey, std::to_string(port));

  const Message hello{.kind = Message::Kind::Hello,
                      .run = master.run,
                      .host = machine_name(),
                      .rank = world_.rank,
                      .size = world_.size,
                      .restart_count = world_.restart_count};
  std::string problem = "it has not started";
  Message answer;
  for (const Stopwatch waited; waited.seconds() < world_.join_timeout() + kVerdictSeconds;) {
    if (!connection_.open()) {
      if (agent) port = agent->check({kSupervisorPortKey}) ? std::stoi(agent->get_to_str(kSupervisorPortKey)) : 0;
      if (port != 0) connection_ = Connection(try_connect(address_of_rank_0(world_), port, problem));
      connection_.send(hello);
      if (connection_.open()) problem = "something listens there, but gave no answer of this run";
    }
    for (Message& message : connection_.receive(true)) answer = std::move(message);
    if (answer.kind == Message::Kind::Welcome || answer.kind == Message::Kind::End) return answer;
    if (!connection_.open()) std::this_thread::sleep_for(kTick);
  }
  throw MachineError(
      "cannot reach rank 0 at {}, port {}, within {:g} s: {}. Check --master_addr, --master_port and the firewall, or "
      "raise --stall_timeout.",
      master.address, master.port, world_.join_timeout(), problem);
}

void Monitor::record(const std::function<void(Activity&)>& change) {
  const std::lock_guard lock(mutex_);
  change(activity_);
}

int Monitor::finish(int exit_code) {
  record([&](Activity& activity) {
    activity.finished = true;
    activity.exit_code = exit_code;
  });
  thread_.join();
  defer_signal_exit(false);
  return exit_code_;
}

void Monitor::fail(const Outcome& outcome) {
  std::unique_lock lock(mutex_);
  failure_ = outcome;
  lock.unlock();
  for (;;) pause();
}

void Monitor::watch(const std::stop_token& stop) {
  AwakeClock clock;
  double beat_at = -kBeatSeconds;
  bool answered = true;
  std::optional<double> failed_at;
  while (!stop.stop_requested()) {
    for (const Message& message : connection_.receive(true)) {
      if (message.kind == Message::Kind::End) {
        connection_.close();
        if (!message.outcome.orderly()) leave(message.outcome, 0);
        exit_code_ = message.outcome.code;
        return;
      }
      if (message.stop_signal != 0) request_stop(message.stop_signal);
      answered = true;
    }

    const double now = clock.now();
    if (!connection_.open()) leave(lost(0, "rank 0"), 1);
    std::unique_lock lock(mutex_);
    if (!failure_ && exit_signal() != 0) failure_ = stopped_by(exit_signal(), world_.rank);
    const auto [activity, failure] = std::pair(activity_, failure_);
    lock.unlock();
    if (failure) {
      if (!failed_at) connection_.send({.kind = Message::Kind::End, .outcome = *failure});
      failed_at = failed_at.value_or(now);
      if (now - *failed_at > kVerdictSeconds) leave(*failure, world_.rank);
    } else if (answered && now - beat_at >= kBeatSeconds) {
      connection_.send({.kind = Message::Kind::Beat, .stop_signal = stop_signal(), .activity = activity});
      beat_at = now;
      answered = false;
    } else if (now - beat_at > world_.stall_timeout + kVerdictSeconds) {
      leave(silent(0, "rank 0", world_.stall_timeout), 1);
    }
  }
}

void Monitor::leave(Outcome outcome, int speaker) {
  connection_.close();  // the supervisor waits for the close, and a large process is slow to end
  outcome.stopping |= stop_signal() != 0;
  report(outcome, world_.rank == speaker);
  _exit(outcome.code);
}

}  // namespace finetune
