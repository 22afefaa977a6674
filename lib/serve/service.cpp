#include "serve/service.h"

#include <algorithm>

#include "base/log.h"

namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sampling, temperature, top_k, top_p, repetition_penalty, log_probabilities)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Generator::Request, id, prompt, max_new_tokens, sampling, seed)

namespace {

constexpr std::chrono::milliseconds kLongestWait(
    50);  // after which a thread looks for a signal, or a client that has gone

}  // namespace

Service::Ticket::Ticket(Service& service, const ServedModel& model, std::vector<Generator::Request> requests)
    : service_(service), count_(std::ssize(requests)) {
  const std::lock_guard lock(service.mutex_);
  if (service.stopping_) throw Refusal(503, "the server is stopping.");
  if (std::ssize(service.tickets_) >= service.max_requests_) {
    throw Refusal(
        429,
        fmt::format("the server has {} requests already (--max_requests). Try again later.", service.max_requests_), {},
        "rate_limit_exceeded");
  }
  first_id_ = service.next_id_;
  for (Generator::Request& request : requests) {
    request.id = service.next_id_++;
    service.counts_.prompt_tokens += std::ssize(request.prompt);
  }
  service.tickets_[first_id_] = this;
  service.orders_.push_back({{"model", model.name()}, {"requests", requests}});
  service.ordered_.notify_one();
}

Service::Ticket::~Ticket() {
  const std::lock_guard lock(service_.mutex_);
  service_.tickets_.erase(first_id_);
  service_.orders_.push_back({{"cancel", first_id_}, {"count", count_}});
  service_.ordered_.notify_one();
}

void Service::Ticket::cancel(size_t index) {
  const std::lock_guard lock(service_.mutex_);
  service_.orders_.push_back({{"cancel", first_id_ + index}, {"count", 1}});
}

std::vector<Service::Event> Service::Ticket::take_events() {
  std::unique_lock lock(service_.mutex_);
  changed_.wait_for(lock, kLongestWait, [&] { return !events_.empty(); });
  if (service_.failed_) throw Refusal(500, "the server has failed. Its log says why.");
  return std::exchange(events_, {});
}

Service::Service(const std::vector<TrainedRun>& runs, const Placement& place, const ServeSettings& settings)
    : place_(place), max_requests_(settings.max_requests), models_(runs.size() + 1) {
  std::set<std::string> names = {"base"};
  for (const TrainedRun& run : runs) {
    if (names.insert(run.name()).second) continue;
    throw ConfigError("--model_path: two models would be named `{}`. Rename a run's directory.", run.name());
  }
  BaseCache shared;
  models_.back() = std::make_unique<ServedModel>(runs.front(), Variant::Base, place, settings, shared);
  for (size_t index = 0; index < runs.size(); ++index) {
    BaseCache own = shared;
    models_[index] = std::make_unique<ServedModel>(runs[index], Variant::Tuned, place, settings, own);
    if (own.holds_the_same(shared)) continue;
    log::note("{} has a base of its own in memory: its weights, or how they are held, differ from `base`.",
              models_[index]->name());
  }
  // Each plan counted only the models before it. A share more leaves room for the others.
  for (const auto& model : models_) model->take_cache(settings, std::ssize(models_) + 1);
}

Service::Counts Service::counts() {
  const std::lock_guard lock(mutex_);
  counts_.requests = std::ssize(tickets_);
  return counts_;
}

bool Service::is_stopping() {
  const std::lock_guard lock(mutex_);
  return stopping_;
}

// Null when it is time to end.
Json Service::take_orders(bool stops) {
  std::unique_lock lock(mutex_);
  if (stops && !std::exchange(stopping_, true)) log::info("stopping, once {} requests are answered", tickets_.size());
  if (stopping_ && tickets_.empty()) return nullptr;
  if (counts_.running + counts_.waiting == 0) ordered_.wait_for(lock, kLongestWait, [&] { return !orders_.empty(); });
  return std::exchange(orders_, Json::array());
}

void Service::deliver(int64_t id, Event event) {
  const auto after = tickets_.upper_bound(id);
  if (after == tickets_.begin()) return;
  Ticket& ticket = *std::prev(after)->second;
  if (id >= ticket.first_id_ + ticket.count_) return;
  event.index = id - ticket.first_id_;
  ticket.events_.push_back(std::move(event));
  ticket.changed_.notify_one();
}

void Service::obey(const Json& orders) {
  for (const Json& order : orders) {
    for (const auto& model : models_) {
      Generator* generator = model->generator();
      for (int64_t i = 0; generator != nullptr && i < order.value("count", 0); ++i)
        generator->cancel(order["cancel"].get<int64_t>() + i);
      if (order.value("model", "") != model->name()) continue;
      std::vector<Generator::Request> requests = order["requests"];
      std::vector<TokenIds> prompts;
      for (Generator::Request& request : requests) {
        generator != nullptr ? generator->submit(std::move(request)) : prompts.push_back(std::move(request.prompt));
      }
      if (generator != nullptr) continue;
      std::vector<Json> predictions = model->predict(prompts);
      const std::lock_guard lock(mutex_);
      for (size_t i = 0; i < predictions.size(); ++i) {
        deliver(order["requests"][i]["id"],
                {.status = Generator::Status::Stopped, .prediction = std::move(predictions[i])});
      }
    }
  }
}

// One pass of each model that has work.
void Service::step() {
  std::vector<Generator::Progress> progress;
  Counts now;
  for (const auto& model : models_) {
    Generator* generator = model->generator();
    if (generator == nullptr) continue;
    if (!generator->idle()) std::ranges::move(generator->step(), std::back_inserter(progress));
    now.running += generator->running();
    now.waiting += generator->waiting();
    now.computed_tokens += generator->computed_tokens();
  }
  const std::lock_guard lock(mutex_);
  now.prompt_tokens = counts_.prompt_tokens;
  now.generated_tokens = counts_.generated_tokens + std::ssize(progress);
  counts_ = now;
  for (auto& [id, choice, status] : progress) deliver(id, {.choice = std::move(choice), .status = status});
}

void Service::run(const std::function<bool()>& stops) try {
  Group& group = *place_.group;
  while (true) {
    Json orders = group.rank() == 0 ? take_orders(stops()) : Json();
    if (group.size() > 1) orders = Json::parse(group.broadcast_text(orders.dump()));
    if (orders.is_null()) return;
    obey(orders);
    step();
  }
} catch (const std::exception&) {
  const std::lock_guard lock(mutex_);
  failed_ = stopping_ = true;
  throw;
}

}  // namespace finetune
