#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "serve/served_model.h"
#include "telemetry/http_message.h"

namespace finetune {

// Runs the models on one thread of every rank, for the threads that serve clients on rank 0.
class Service {
 public:
  // Its id is the request's index in its ticket.
  using Event = ServedModel::Progress;

  // One client's place. When it goes, whatever is left of its requests is cancelled.
  class Ticket {
   public:
    // A full queue, or a server that is stopping, is a Refusal. The requests' ids are set here.
    Ticket(Service& service, const ServedModel& model, std::vector<Generator::Request> requests);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Those since the last call. It waits a moment for one. If the models have failed, that is a Refusal.
    std::vector<Event> take_events();
    // One answer that is being generated.
    void cancel(int64_t index);

   private:
    friend class Service;

    Service& service_;
    size_t model_;
    int64_t first_id_;  // which also names the client
    int64_t count_;
    std::vector<Event> events_;
    std::condition_variable changed_;
  };

  struct Counts {
    int64_t requests = 0;  // that hold a ticket
    int64_t running = 0;   // answers
    int64_t waiting = 0;
    int64_t prompt_tokens = 0;
    int64_t computed_tokens = 0;
    int64_t generated_tokens = 0;
  };

  // What rank 0 tells the others: to take on a client's requests, or else to cancel one of them, or all.
  struct Order {
    static constexpr int64_t kAll = -1;

    size_t model;
    int64_t client;
    std::vector<Generator::Request> requests;
    int64_t cancelled = kAll;
  };

  // All ranks make it together. The models are the runs', and then the first one's base.
  Service(const std::vector<TrainedRun>& runs, const Placement& place, const ServeSettings& settings);

  const std::vector<std::unique_ptr<ServedModel>>& models() const { return models_; }
  Counts counts();
  void refuse_if_stopping() const;

  // Until `stops` says so on rank 0, and then until no work is left.
  void run(const std::function<bool()>& stops);

 private:
  std::optional<std::vector<Order>> take_orders(bool stops);
  void obey(std::vector<Order> orders);
  size_t choose_model();
  void step(size_t model);
  void deliver(Event event);

  const Placement& place_;
  int64_t max_requests_;
  std::vector<std::unique_ptr<ServedModel>> models_;
  std::vector<double> seconds_;  // by model: what its passes have taken
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;  // guards all below, and the tickets' events
  std::condition_variable ordered_;
  std::vector<Order> orders_;
  std::map<int64_t, Ticket*> tickets_;  // by their first ids
  int64_t next_id_ = 0;
  Counts counts_;
  bool failed_ = false;
};

}  // namespace finetune
