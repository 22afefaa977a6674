#pragma once

#include <deque>

#include "generate/stepper.h"

namespace finetune {

// Continuous batching over a KV cache: a request that ends gives its slot to the next, so the batch stays full.
// It borrows the model, so a caller that has one on the device needs no second. An answer depends on the seed and its
// request's id, not on the other requests. All ranks make the same calls.
class Generator {
 public:
  struct Limits {
    int64_t batch_size;  // the most requests at once; memory may allow fewer
    int64_t capacity;    // the most tokens of one, prompt and answer together
  };
  struct Request {
    int64_t id;
    TokenIds prompt;  // shorter than the capacity, and no longer than a pass
    int64_t max_new_tokens;
  };
  enum class Status { Running, Stopped, OutOfRoom };
  struct Progress {
    int64_t id;
    TokenIds answer;  // so far, without the stop token
    Status status;
  };

  Generator(const BorrowedModel& borrowed, const Limits& limits, TokenIds stop_ids);

  void submit(Request request) { waiting_.push_back(std::move(request)); }
  // One pass: prefills the requests that are new, or else decodes a token for all. Empty when none is left.
  std::vector<Progress> step();
  void cancel(int64_t id);

  // Past one length, longrope rotates all of a row's keys differently, so they are computed again in one pass, which
  // the plan must allow for. 0 if no request gets that far.
  static int64_t refill_length(const Architecture& model, int64_t capacity);

 private:
  struct Sequence {
    int64_t id;
    TokenIds ids;
    int64_t prompt_length;
    int64_t max_length;
    bool cached = false;  // all its tokens but the last are
  };

  int64_t count_slots(int64_t wanted) const;
  void admit();
  std::vector<int64_t> next_slots() const;
  TokenIds choose_next_tokens(std::span<const int64_t> slots);

  BorrowedModel borrowed_;
  int64_t capacity_;
  int64_t refill_length_;
  TokenIds stop_ids_;
  std::deque<Request> waiting_;
  std::vector<std::optional<Sequence>> slots_;
  Stepper stepper_;
};

}  // namespace finetune
