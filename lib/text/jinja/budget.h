#pragma once

#include <cstddef>
#include <cstdint>

// A template comes with a downloaded model, so its time, stack and memory are all bounded.
namespace finetune::jinja {

constexpr size_t kMaxSourceBytes = 1 << 20;
constexpr size_t kMaxTextBytes = 64 << 20;  // any one string, and the output
constexpr int kMaxDepth = 300;              // of syntax, of evaluation and of values
constexpr size_t kMaxSteps = 10'000'000;
constexpr size_t kBytesPerStep = 64;

// While it lives, the thread's work is charged to it. A step is one operation, one item or kBytesPerStep of text.
class Budget {
 public:
  explicit Budget(size_t steps);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  static void spend(size_t steps);
  static void spend_bytes(size_t bytes) { spend(1 + bytes / kBytesPerStep); }

 private:
  size_t steps_;
  size_t spent_ = 0;
};

void check_text_size(size_t bytes);
void check_depth(int depth);

// One level of recursion.
class Nested {
 public:
  explicit Nested(int& depth) : depth_(depth) { check_depth(++depth_); }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --depth_; }

 private:
  int& depth_;
};

}  // namespace finetune::jinja
