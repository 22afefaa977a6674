#pragma once

#include <list>

#include "generate/stepper.h"

namespace finetune {

// Continuous batching over a KV cache: a request that ends gives its slot to the next, so the batch stays full.
// Requests with a common prefix share its prefill and its cache. It borrows the model, so a caller that has one on the
// device needs no second. An answer depends on its request alone. The stages of a pipeline make the same calls.
//
// Clients take turns at the passes, and get equal shares of the slots, however many requests each has.
class Generator {
 public:
  struct Request {
    int64_t id;
    TokenIds prompt;  // shorter than the capacity, and no longer than a pass
    int64_t max_new_tokens;
    Sampling sampling;
    uint64_t seed;
    int64_t client = 0;
  };
  enum class Status { Running, Stopped, OutOfRoom, NotFinite };
  struct Progress {
    int64_t id;
    Choice choice;  // the next token: a stop token if it has Stopped
    Status status;
  };

  // If the plan has a cache, that is used, and no request may live through a training pass. Else the cache has those
  // slots and that capacity, and takes what it can use of one of `shares` of the memory that the plan leaves.
  Generator(const BorrowedModel& borrowed, TokenIds stop_ids, const CacheSize& wanted, int64_t shares = 1);

  void submit(Request request);
  // One pass, for the client that has waited longest: prefills its requests that are new, or else decodes a token for
  // all. Only if it is not idle.
  std::vector<Progress> step();
  void cancel(int64_t id);
  void cancel_client(int64_t client);

  int64_t running() const {
    return std::ranges::count_if(slots_, [](const auto& slot) { return slot.has_value(); });
  }
  int64_t waiting() const;
  bool idle() const { return clients_.empty(); }
  // All that went through the model.
  int64_t computed_tokens() const { return computed_tokens_; }

  // Past one length, longrope rotates all of a row's keys differently, so they are computed again in one pass, which
  // the plan must allow for. 0 if no request gets that far.
  static int64_t refill_length(const Architecture& model, int64_t capacity);

 private:
  struct Sequence {
    Request request;  // whose prompt grows by the answer
    int64_t max_length;
    int64_t cached;  // how many of its tokens are
  };
  struct Donor {
    int64_t slot = 0;
    int64_t tokens = 0;
    bool ready = true;  // it has computed them
  };

  struct Client {
    int64_t last_pass;  // that served it
    std::list<Request> waiting;
    int64_t running = 0;
  };
  enum class Eviction { Allowed, Forbidden };

  Donor find_donor(const TokenIds& prompt, int64_t max_length) const;
  void admit(Eviction eviction);
  bool evict_from_client_with(int64_t least_running);
  std::vector<Stepper::Row> take_rows();
  void release(int64_t slot);

  BorrowedModel borrowed_;
  TokenIds stop_ids_;
  KvCache cache_;
  Stepper stepper_;
  int64_t refill_length_;
  int64_t longest_sharer_ = INT64_MAX;  // beyond which RoPE depends on a sequence's length
  std::map<int64_t, Client> clients_;   // that have requests
  std::vector<std::optional<Sequence>> slots_;
  int64_t passes_ = 0;
  int64_t computed_tokens_ = 0;
};

}  // namespace finetune
