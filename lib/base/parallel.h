#pragma once

#include <cstddef>
#include <functional>

namespace finetune {

// Calls task(0) to task(count - 1) on all usable cores. If some throw, the lowest index's exception is rethrown,
// so that the error does not depend on timing.
void parallel_for(size_t count, const std::function<void(size_t)>& task);

}  // namespace finetune
