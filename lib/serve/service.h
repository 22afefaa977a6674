#pragma once

#include <condition_variable>

#include "generate/generator.h"
#include "run/loaded_model.h"
#include "serve/settings.h"
#include "telemetry/metrics_server.h"

namespace finetune {

class Scorer;

// One run's model, or the base, under its name. The accessors from name() to classes() are thread-safe.
class ServedModel {
 public:
  enum class Kind { Generator, Classifier, Reward };
  // A request's next token; or, from a model that does not generate, its scores.
  struct Progress : Generator::Progress {
    std::vector<double> scores;
  };
  struct Load {
    int64_t running = 0;
    int64_t waiting = 0;
    int64_t computed_tokens = 0;
  };

  // All ranks construct the model together. Models share the base weights in `bases`, and the first
  // leaves room for the `later_models`.
  ServedModel(const TrainedRun& run, Variant variant, const Placement& place, const ServeSettings& settings,
              BaseCache& bases, int64_t later_models = 0);

  // Once all the models are loaded, each takes its KV cache from the memory that is left.
  void take_cache(const ServeSettings& settings, int64_t shares);

  const std::string& name() const { return name_; }
  Kind kind() const { return kind_; }
  const Config& config() const { return config_; }
  const Prompter& prompter() const { return prompter_; }
  const Prompter& chat_prompter() const { return chat_prompter_; }
  int64_t max_length() const { return max_length_; }
  int64_t vocabulary() const { return text_.vocabulary_size; }
  size_t longest_token() const { return longest_token_; }  // in bytes
  // A classifier's classes, in the order of its scores.
  const Classes& classes() const;

  // For answers to chat_prompter()'s prompts, or else to prompter()'s. Made on first use, and thread-safe.
  GrammarCompiler& grammars(bool chat) const;

  // Generator's interface, for every kind of model.
  void submit(Generator::Request request);
  std::vector<Progress> step();
  void cancel(int64_t id);
  void cancel_client(int64_t client);
  bool idle() const;
  void add_load(Load& total) const;

 private:
  std::string name_;
  Kind kind_ = Kind::Generator;
  ModelText text_;
  Config config_;
  Config chat_config_;
  Prompter prompter_;
  Prompter chat_prompter_;
  int64_t max_length_;
  size_t longest_token_ = 0;
  TokenIds stop_ids_;
  mutable std::array<std::once_flag, 2> grammars_made_;
  mutable std::array<std::optional<GrammarCompiler>, 2> grammars_;
  std::optional<LoadedModel> loaded_;
  std::optional<Generator> generator_;
  std::shared_ptr<Scorer> scorer_;
};

// Whether the run's config cuts a long text to fit.
bool cuts_text(const ServedModel& model, const Prompter& prompter);

// Throws a Refusal for input that surely has too many tokens, before any template or tokenizer sees the input. `name`
// is for messages. The prompt may hold `copies` of what is given.
void check_before_tokenising(const ServedModel& model, const OrderedJson& given, const std::string& name,
                             bool text_is_cut = false, size_t copies = 1);

// The turns as that check is to weigh them: a picture counts as a few tokens, whatever its bytes.
OrderedJson without_pictures(OrderedJson turns);
// Throws a Refusal unless the prompt and the answer fit the context. Without `max_tokens`, the answer may have the
// run's max_new_tokens, or else the rest of the context.
Generator::Request make_request(const ServedModel& model, TokenIds prompt, std::optional<int64_t> max_tokens,
                                const Sampling& sampling, uint64_t seed);

// What all of a client's answers are held to, for the ranks that have not compiled its grammar.
struct HeldFormat {
  std::string description;  // from AnswerFormat::describe; empty for free answers
  bool chat = false;
};

// Runs the models on one thread of every rank, for the threads that serve clients on rank 0.
class Service {
 public:
  // An event's id is the request's index in its ticket.
  using Event = ServedModel::Progress;

  // One client's place in the queue. The destructor cancels the client's unfinished requests.
  class Ticket {
   public:
    // A full queue, or a server that is stopping, is a Refusal. The requests' ids are set here.
    Ticket(Service& service, const ServedModel& model, std::vector<Generator::Request> requests, HeldFormat format);
    ~Ticket();

    // The events since the last call, after a short wait if there are none. A failure of the models is a Refusal.
    std::vector<Event> take_events();
    // Cancels one answer that is being generated.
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

  // Submits a client's requests or, without requests, cancels one or all of that client's requests.
  struct Order {
    static constexpr int64_t kAll = -1;

    size_t model;
    int64_t client;
    std::vector<Generator::Request> requests;
    int64_t cancelled = kAll;
    HeldFormat format;
  };

  // All ranks construct the service together. The models are each run's model, and then the first run's base.
  Service(const std::vector<TrainedRun>& runs, const Placement& place, const ServeSettings& settings);

  const std::vector<std::unique_ptr<ServedModel>>& models() const { return models_; }
  void write_metrics(Metrics& metrics);
  void refuse_if_stopping() const;

  // Runs until `stops` holds on rank 0, and then until no work is left.
  void run(const std::function<bool()>& stops);

 private:
  std::optional<std::vector<Order>> take_orders(bool stops);
  void obey(const std::vector<Order>& orders);
  size_t choose_model();
  void step(size_t model);
  void deliver(Event event);

  const Placement& place_;
  int64_t max_requests_;
  std::vector<std::unique_ptr<ServedModel>> models_;
  std::vector<double> seconds_;  // by model: the time spent running it
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;  // guards all below, and the tickets' events
  std::condition_variable ordered_;
  std::vector<Order> orders_;
  std::map<int64_t, Ticket*> tickets_;  // by their first ids
  int64_t next_id_ = 0;
  ServedModel::Load load_;  // of all models
  int64_t prompt_tokens_ = 0;
  int64_t generated_tokens_ = 0;
  bool failed_ = false;
};

}  // namespace finetune
