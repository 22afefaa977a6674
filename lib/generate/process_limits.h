#pragma once

#include <cstdint>

namespace finetune {

// How much more this process may allocate under `ulimit -d` and `ulimit -v`.
int64_t bytes_within_process_limits();

}  // namespace finetune
