#pragma once

#include <condition_variable>
#include <mutex>

#include "serve/served_model.h"

namespace finetune {

// A request that is not answered, with its HTTP status.
struct Refusal : std::runtime_error {
  Refusal(int status, const std::string& message, std::string parameter = {}, std::string code = {})
      : std::runtime_error(message), status(status), parameter(std::move(parameter)), code(std::move(code)) {}

  int status;
  std::string parameter;
  std::string code;
};

// Runs the models on one thread of every rank, for the threads that serve clients on rank 0.
class Service {
 public:
  // The next token of one of a ticket's requests; or, from a model that does not generate, its whole prediction.
  struct Event {
    size_t index;
    Choice choice;
    Generator::Status status;
    Json prediction;
  };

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
    void cancel(size_t index);

   private:
    friend class Service;

    Service& service_;
    int64_t first_id_;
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

  // All ranks make it together. The models are the runs', and then the first one's base.
  Service(const std::vector<TrainedRun>& runs, const Placement& place, const ServeSettings& settings);

  const std::vector<std::unique_ptr<ServedModel>>& models() const { return models_; }
  Counts counts();
  bool is_stopping();

  // Until `stops` says so on rank 0, and then until no ticket is left.
  void run(const std::function<bool()>& stops);

 private:
  Json take_orders(bool stops);
  void obey(const Json& orders);
  void step();
  void deliver(int64_t id, Event event);

  const Placement& place_;
  int64_t max_requests_;
  std::vector<std::unique_ptr<ServedModel>> models_;

  std::mutex mutex_;  // guards all below, and the tickets' events
  std::condition_variable ordered_;
  Json orders_ = Json::array();         // for every rank: requests, and the ids of those that are cancelled
  std::map<int64_t, Ticket*> tickets_;  // by their first ids
  int64_t next_id_ = 0;
  Counts counts_;
  bool stopping_ = false;
  bool failed_ = false;
};

}  // namespace finetune
