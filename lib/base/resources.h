#pragma once

#include <cstddef>
#include <functional>

#include "base/files.h"

namespace finetune {

// What this process may use, within its control group's limits. `root` is where /proc and /sys are found.
int usable_cores(const fs::path& root = "/");
int64_t available_memory(const fs::path& root = "/");

int64_t peak_resident_memory();

// Calls task(0) to task(count - 1) on all usable cores. If tasks throw, the lowest index's exception is rethrown,
// so that the error does not depend on timing.
void parallel_for(size_t count, const std::function<void(size_t)>& task);

}  // namespace finetune
