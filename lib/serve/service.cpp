#include "serve/service.h"

#include "base/log.h"

namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sampling, temperature, top_k, top_p, repetition_penalty, log_probabilities)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Generator::Request, id, prompt, max_new_tokens, sampling, seed, client)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HeldFormat, description, chat)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Service::Order, model, client, requests, cancelled, format)

namespace {

// A waiting thread wakes this often, to look for a signal or for a client that has left.
constexpr std::chrono::milliseconds kLongestWait(50);

// What rank 0 tells the other ranks before each micro-batch.
struct ServiceTurn {
  bool ends = false;
  std::vector<Service::Order> orders;
  size_t model = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ServiceTurn, ends, orders, model)

}  // namespace

Service::Ticket::Ticket(Service& service, const ServedModel& model, std::vector<Generator::Request> requests,
                        HeldFormat format)
    : service_(service),
      model_(std::ranges::find(service.models_, &model, &std::unique_ptr<ServedModel>::get) - service.models_.begin()),
      count_(std::ssize(requests)) {
  const std::lock_guard lock(service.mutex_);
  service.refuse_if_stopping();
  if (std::ssize(service.tickets_) >= service.max_requests_) {
    throw Refusal(
        429,
        fmt::format("the server has {} requests already (--max_requests). Try again later.", service.max_requests_), {},
        "rate_limit_exceeded");
  }
  first_id_ = service.next_id_;
  for (Generator::Request& request : requests) {
    request.id = service.next_id_++;
    request.client = first_id_;
    service.prompt_tokens_ += std::ssize(request.prompt);
  }
  service.tickets_[first_id_] = this;
  service.orders_.push_back({model_, first_id_, std::move(requests), Order::kAll, std::move(format)});
  service.ordered_.notify_one();
}

Service::Ticket::~Ticket() {
  const std::lock_guard lock(service_.mutex_);
  service_.tickets_.erase(first_id_);
  service_.orders_.push_back({model_, first_id_});
  service_.ordered_.notify_one();
}

void Service::Ticket::cancel(int64_t index) {
  const std::lock_guard lock(service_.mutex_);
  service_.orders_.push_back({model_, first_id_, {}, first_id_ + index});
}

std::vector<Service::Event> Service::Ticket::take_events() {
  std::unique_lock lock(service_.mutex_);
  changed_.wait_for(lock, kLongestWait, [&] { return !events_.empty(); });
  if (service_.failed_) throw Refusal(500, "the server has failed. The server's log says why.");
  return std::exchange(events_, {});
}

Service::Service(const std::vector<TrainedRun>& runs, const Placement& place, const ServeSettings& settings)
    : place_(place), max_requests_(settings.max_requests), models_(runs.size() + 1), seconds_(models_.size()) {
  std::set<std::string> names = {"base"};
  for (const TrainedRun& run : runs) {
    if (names.insert(run.name()).second) continue;
    throw ConfigError("--model_path: two models would be named `{}`. Rename a run's directory.", run.name());
  }
  BaseCache shared;
  models_.back() =
      std::make_unique<ServedModel>(runs.front(), Variant::Base, place, settings, shared, std::ssize(runs));
  for (size_t index = 0; index < runs.size(); ++index) {
    BaseCache own = shared;
    models_[index] = std::make_unique<ServedModel>(runs[index], Variant::Tuned, place, settings, own);
    if (own.holds_the_same(shared)) continue;
    log::note("{} has a base of its own in memory: its weights, or how they are held, differ from `base`.",
              models_[index]->name());
  }
  // Each plan counted only the models before it. One extra share leaves memory for the later models' work.
  for (const auto& model : models_) model->take_cache(settings, std::ssize(models_) + 1);
}

void Service::write_metrics(Metrics& metrics) {
  const auto set = [&](const std::string& name, const char* help, int64_t value) {
    metrics.set("finetune_" + name, help, static_cast<double>(value));
  };
  const std::lock_guard lock(mutex_);
  set("requests", "Requests that are being answered or wait.", std::ssize(tickets_));
  set("answers_running", "Answers that have a place in a KV cache.", load_.running);
  set("answers_waiting", "Answers that wait for a place in a KV cache, and rows to be scored.", load_.waiting);
  set("prompt_tokens_total", "Tokens of all the answers' prompts.", prompt_tokens_);
  set("generated_tokens_total", "Tokens generated.", generated_tokens_);
  set("computed_tokens_total", "Tokens that went through a model. A shared prefix counts once.", load_.computed_tokens);
}

void Service::refuse_if_stopping() const {
  if (stopping_) throw Refusal(503, "the server is stopping.");
}

// Returns nothing once the service is to end.
std::optional<std::vector<Service::Order>> Service::take_orders(bool stops) {
  const bool idle = std::ranges::all_of(models_, &ServedModel::idle);
  std::unique_lock lock(mutex_);
  if (stops && !stopping_.exchange(true)) log::info("stopping, once {} requests are answered", tickets_.size());
  if (stopping_ && idle && orders_.empty()) return std::nullopt;
  if (idle) ordered_.wait_for(lock, kLongestWait, [&] { return !orders_.empty(); });
  return std::exchange(orders_, {});
}

void Service::obey(const std::vector<Order>& orders) {
  for (const Order& order : orders) {
    ServedModel& model = *models_[order.model];
    const auto& [format, chat] = order.format;
    const bool compiles = !format.empty() && place_.world.rank > 0 && place_.world.rank + 1 == place_.world.size;
    const Grammar grammar = compiles ? model.grammars(chat).compile_trusted(format) : nullptr;
    for (Generator::Request request : order.requests) {
      if (grammar) request.grammar = grammar;
      model.submit(std::move(request));
    }
    if (!order.requests.empty()) continue;
    order.cancelled == Order::kAll ? model.cancel_client(order.client) : model.cancel(order.cancelled);
  }
}

// Chooses the model with work that has had the least time, so one model's long micro-batch is followed by many short
// micro-batches of another. If no model has work, returns an idle model.
size_t Service::choose_model() {
  const auto claim = [&](size_t model) { return std::pair{models_[model]->idle(), seconds_[model]}; };
  size_t chosen = 0;
  for (size_t model = 1; model < models_.size(); ++model) chosen = claim(model) < claim(chosen) ? model : chosen;
  // An idle model saves up no time, and all times are reset once every model is idle.
  for (double& seconds : seconds_) seconds = models_[chosen]->idle() ? 0 : std::max(seconds, seconds_[chosen]);
  return chosen;
}

void Service::deliver(Event event) {
  const auto after = tickets_.upper_bound(event.id);
  if (after == tickets_.begin()) return;
  Ticket& ticket = *std::prev(after)->second;
  event.id -= ticket.first_id_;
  if (event.id >= ticket.count_) return;
  ticket.events_.push_back(std::move(event));
  ticket.changed_.notify_one();
}

// Runs one micro-batch, if the model has work.
void Service::step(size_t model) {
  const Stopwatch stopwatch;
  std::vector<Event> events = models_[model]->idle() ? std::vector<Event>() : models_[model]->step();
  seconds_[model] += stopwatch.seconds();

  const std::lock_guard lock(mutex_);
  load_ = {};
  for (const auto& each : models_) each->add_load(load_);
  if (models_[model]->kind() == ServedModel::Kind::Generator) generated_tokens_ += std::ssize(events);
  for (Event& event : events) deliver(std::move(event));
}

// The ranks' clocks differ, so rank 0 chooses the model for all.
void Service::run(const std::function<bool()>& stops) try {
  Group& group = *place_.group;
  for (;;) {
    ServiceTurn turn{.ends = true};
    if (auto orders = group.rank() == 0 ? take_orders(stops()) : std::nullopt) {
      obey(*orders);
      turn = {false, std::move(*orders), choose_model()};
    }
    if (group.size() > 1) turn = group.broadcast(turn);
    if (turn.ends) return;
    if (group.rank() != 0) obey(turn.orders);
    step(turn.model);
  }
} catch (const std::exception&) {
  const std::lock_guard lock(mutex_);
  stopping_ = failed_ = true;
  throw;
}

}  // namespace finetune
