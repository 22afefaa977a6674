#include "ops/streams.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cmath>
#include <deque>
#include <map>

#include "base/json.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "ops/device.h"

namespace finetune::ops {

c10::Stream current_on(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

// The current stream's work from construction until `end`, by the GPU's own clock.
struct GpuInterval {
  explicit GpuInterval(c10::Device device) : stream(current_on(device)) { started.record(stream); }

  void end() { ended.record(stream); }
  double seconds() const {
    ended.synchronize();
    return started.elapsedTime(ended) / 1000;
  }

  c10::Stream stream;
  c10::Event started{c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT};
  c10::Event ended{c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT};
};

namespace {

// Makes `then` wait for the work queued on `first`.
void order(const c10::Stream& first, const c10::Stream& then) {
  c10::Event reached(first.device_type());
  reached.record(first);
  reached.block(then);
}

constexpr size_t kSamples = 6;           // even, as every other round is in reverse
constexpr double kSampleSeconds = 1e-4;  // events resolve half a microsecond
constexpr double kShortestRun = 4e-6;
constexpr double kLongestHeadStart = 1e-3;
constexpr double kSecondsToCool = 0.1;
constexpr double kSecondsToWarm = 0.03;

GpuInterval time_runs(c10::Device device, const std::function<void()>& work, int runs) {
  GpuInterval interval(device);
  for (int run = 0; run < runs; ++run) work();
  interval.end();
  return interval;
}

// One rival's samples, each of `runs` runs.
struct Samples {
  int runs;
  double head_start;  // seconds for the host to queue a whole sample
  std::vector<GpuInterval> intervals;

  double median() const {
    std::vector<double> seconds;
    for (const GpuInterval& interval : intervals) seconds.push_back(interval.seconds() / runs);
    std::ranges::sort(seconds);
    return (seconds[(kSamples / 2) - 1] + seconds[kSamples / 2]) / 2;
  }
};

const std::string& profile_path() {
  static const std::string path = environment("FINETUNE_PROFILE").value_or("");
  return path;
}

}  // namespace

void synchronize(c10::Device device) {
  if (device.is_cuda()) current_on(device).synchronize();
}

SideStream::SideStream(c10::Device device) {
  if (device.is_cuda()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

void SideStream::run(const std::function<void()>& work) const {
  if (stream_) order(current_on(stream_->device()), *stream_);
  const c10::OptionalStreamGuard guard(stream_);
  work();
}

void SideStream::join() const {
  if (stream_) order(*stream_, current_on(stream_->device()));
}

std::vector<double> seconds_on_gpu(c10::Device device, const std::vector<std::function<void()>>& rivals) {
  // An idle GPU lowers its clock.
  static std::optional<Stopwatch> since_timing;
  if (!since_timing || since_timing->seconds() > kSecondsToCool) spin_gpu(kSecondsToWarm);
  synchronize(device);

  std::vector<Samples> samples;
  for (const std::function<void()>& work : rivals) {
    // The first run finds the device idle, and so takes at least as long as the host needs to launch the work.
    const double first = std::max(time_runs(device, work, 1).seconds(), kShortestRun);
    const auto runs = static_cast<int>(std::ceil(kSampleSeconds / first));
    samples.push_back({runs, std::min(1.5 * runs * first, kLongestHeadStart)});
  }
  for (size_t round = 0; round < kSamples; ++round) {
    for (size_t turn = 0; turn < rivals.size(); ++turn) {
      const size_t i = round % 2 == 0 ? turn : rivals.size() - 1 - turn;
      spin_gpu(samples[i].head_start);
      samples[i].intervals.push_back(time_runs(device, rivals[i], samples[i].runs));
    }
  }
  std::vector<double> seconds;
  for (const Samples& rival : samples) seconds.push_back(rival.median());
  since_timing.emplace();
  return seconds;
}

struct Profile::Events {
  Of span;
  GpuInterval whole;
  std::deque<std::pair<std::string, GpuInterval>> calls;  // with each op's name
};

bool Profile::wanted() { return !profile_path().empty(); }

Profile::Profile(Of span, c10::Device device, int rank) {
  if (!wanted() || rank != 0) return;
  static bool trains = false;
  static bool noted = false;
  trains = trains || span == Of::Step;
  if (!device.is_cuda()) {
    if (!std::exchange(noted, true)) log::note("FINETUNE_PROFILE does not apply: it times a GPU, and the CPU is used.");
  } else if (span == Of::Step || !trains) {
    events_ = std::make_unique<Events>(Events{span, GpuInterval(device)});
    open = events_.get();
  }
}

Profile::~Profile() {
  if (events_) open = nullptr;
}

void Profile::write() const {
  if (!events_) return;
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
  };
  GpuInterval& whole = events_->whole;
  whole.end();
  double rest = whole.seconds();
  std::map<std::string, Total> by_op;
  for (const auto& [op, interval] : events_->calls) {
    const bool beside = interval.stream != whole.stream;
    const double seconds = interval.seconds();
    Total& total = by_op[beside ? op + " (side stream)" : op];
    ++total.calls;
    total.seconds += seconds;
    if (!beside) rest -= seconds;
  }
  by_op[events_->span == Of::Step ? "the rest of the update" : "the rest of the step"] = {1, std::max(rest, 0.0)};

  std::vector<std::pair<std::string, Total>> lines(by_op.begin(), by_op.end());
  std::ranges::stable_sort(lines, std::greater(), [](const auto& line) { return line.second.seconds; });
  std::string text;
  for (const auto& [op, total] : lines)
    text += dump_json({{"op", op}, {"calls", total.calls}, {"ms", std::round(1e7 * total.seconds) / 1e4}}) + "\n";
  write_file(profile_path(), text);
}

void ProfiledOp::start(std::string name) {
  Profile::open->calls.emplace_back(std::move(name), Profile::open->whole.stream.device());
  events_ = std::exchange(Profile::open, nullptr);
}

void ProfiledOp::end() {
  Profile::open = events_;
  if (std::uncaught_exceptions() == 0) events_->calls.back().second.end();
}

}  // namespace finetune::ops
