#include "text/jinja/budget.h"

#include "base/error.h"

namespace finetune::jinja {
namespace {

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(size_t steps) : steps_(steps) { current = this; }
Budget::~Budget() { current = nullptr; }

void Budget::spend(size_t steps) {
  if (current == nullptr) return;
  if (steps > current->steps_ - current->spent_) throw InputError("it takes more than {} steps", current->steps_);
  current->spent_ += steps;
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) throw InputError("it makes a text of more than {} MiB", kMaxTextBytes >> 20);
}

void check_depth(int depth) {
  if (depth > kMaxDepth) throw InputError("it nests more than {} levels deep", kMaxDepth);
}

}  // namespace finetune::jinja
