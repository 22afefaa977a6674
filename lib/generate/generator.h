#pragma once

#include <list>

#include "generate/stepper.h"

namespace finetune {

// Continuous batching over a KV cache: a request that ends gives its slot to the next, so the batch stays full.
// Requests with a common prefix share the prefix's prefill and cache. An answer depends on its own request alone.
// Clients take turns at the micro-batches, and get equal shares of the slots, however many requests each has.
// All the stages of a pipeline make the same calls.
class Generator {
 public:
  struct Request {
    int64_t id;
    TokenIds prompt;  // shorter than the cache's capacity, and no longer than a micro-batch
    int64_t max_new_tokens;
    Sampling sampling;
    uint64_t seed;
    int64_t client = 0;
    Grammar grammar;                 // null for a free answer. Only the last stage of a pipeline needs it
    std::optional<Matcher> matcher;  // the generator's own, which stays with a request that is evicted
    Pictures pictures;               // keeps the prompt's pictures known, where nothing else does
  };
  enum class Status { Running, Stopped, OutOfRoom, NotFinite, Stuck };
  struct Progress {
    int64_t id;
    Choice choice;  // the next token, which is a stop token if the status is Stopped
    Status status;
  };

  // If the plan has a KV cache, the generator uses that cache, and no request may outlive the next training step.
  // Otherwise the cache has the wanted size, in at most 1 / `shares` of the memory that the plan leaves.
  Generator(const BorrowedModel& borrowed, TokenIds stop_ids, const CacheSize& wanted, int64_t shares = 1);

  void submit(Request request);
  // Runs one micro-batch for the client that has waited longest: prefills the client's new requests, or else decodes a
  // token for each request. The generator must not be idle.
  std::vector<Progress> step();
  void cancel(int64_t id);
  void cancel_client(int64_t client);

  int64_t running() const {
    return std::ranges::count_if(slots_, [](const auto& slot) { return slot.has_value(); });
  }
  int64_t waiting() const;
  bool idle() const { return clients_.empty(); }
  int64_t computed_tokens() const { return computed_tokens_; }  // prefilled and decoded

  // The length at which longrope starts to rotate all of a row's keys differently. The row is then prefilled again, in
  // one micro-batch, which the plan must allow for. Returns 0 if no request can get that long.
  static int64_t refill_length(const Architecture& model, int64_t capacity);

 private:
  struct Sequence {
    Request request;  // the answer's tokens are appended to the prompt
    int64_t max_length;
    int64_t cached;  // how many of the tokens are in the KV cache
  };
  // A running sequence whose first tokens a new request can share.
  struct Donor {
    int64_t slot = 0;
    int64_t tokens = 0;
    bool ready = true;  // the donor has prefilled those tokens
  };
  struct Client {
    int64_t last_micro_batch;  // the last that served this client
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
  int64_t longest_sharer_ = INT64_MAX;  // a longer sequence shares nothing: its RoPE depends on its length
  std::map<int64_t, Client> clients_;   // only those with requests
  std::vector<std::optional<Sequence>> slots_;
  int64_t micro_batches_ = 0;
  int64_t computed_tokens_ = 0;
};

}  // namespace finetune
