#pragma once

#include <functional>
#include <memory>

namespace finetune::ops {

// GPU work that is recorded once and then launched whole, as a CUDA graph. Every replay has the same addresses and
// arguments, so what changes must be read from memory that stays: device memory, or pinned host memory.
class Graphs {
 public:
  using Replay = std::function<void()>;  // on the current stream

  // Records `work` without running it. It may not make the host wait, and must have run before.
  // The graphs of one Graphs share the memory of their temporaries, and so may not run at the same time.
  Replay record(const std::function<void()>& work);

 private:
  std::shared_ptr<void> first_;  // the graph that owns that memory
};

}  // namespace finetune::ops
