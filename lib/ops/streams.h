#pragma once

#include <c10/core/Stream.h>
#include <fmt/core.h>

#include <functional>
#include <memory>
#include <optional>

// CUDA streams, and timing by their events.
namespace finetune::ops {

// The host waits for the device's current stream.
void synchronize(c10::Device device);

// Runs GPU work concurrently with the current stream. On other devices the work runs immediately.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  // The work starts after everything queued on the current stream so far.
  void run(const std::function<void()>& work) const;
  // Makes the current stream wait for all work given to `run` so far.
  void join() const;

 private:
  std::optional<c10::Stream> stream_;
};

// The median GPU time of one run of each rival, with the host ahead of the device, as in training. Each rival must have
// run before. The rivals take turns, so that a drifting clock favours none.
std::vector<double> seconds_on_gpu(c10::Device device, const std::vector<std::function<void()>>& rivals);

// If FINETUNE_PROFILE names a file, measures the GPU time of each op in one training step or decoding step. A training
// process profiles only training steps, with any decoding inside them, so that sample answers do not replace the file.
class Profile {
 public:
  enum class Of { Step, DecodingStep };

  static bool wanted();

  Profile(Of span, c10::Device device, int rank);  // only rank 0 measures
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  // Waits for the device, and rewrites the file with a JSON line for each op, longest first. One more line has the
  // remaining time, so that the lines of the main stream add up to the whole.
  void write() const;

 private:
  friend class ProfiledOp;
  struct Events;

  static inline Events* open = nullptr;  // also null inside an op, whose time includes nested ops
  std::unique_ptr<Events> events_;
};

// Counts the work that the current stream is given within its scope as one call of the named op.
class ProfiledOp {
 public:
  template <typename... Args>
  explicit ProfiledOp(fmt::format_string<const Args&...> name, const Args&... args) {
    if (Profile::open != nullptr) start(fmt::format(name, args...));
  }
  ProfiledOp(const ProfiledOp&) = delete;
  ProfiledOp& operator=(const ProfiledOp&) = delete;
  ~ProfiledOp() {
    if (events_ != nullptr) end();
  }

 private:
  void start(std::string name);
  void end();

  Profile::Events* events_ = nullptr;
};

}  // namespace finetune::ops
