#pragma once

#include "config/config.h"
#include "config/load.h"
#include "report/report.h"

namespace finetune {

// The trials of a sweep, and how they are to be run and ranked.
struct SearchSpace {
  std::vector<OrderedJson> trials;  // each maps dotted keys to values
  bool minimise = true;
  std::string metric = "loss";       // or another score of an evaluation
  std::optional<std::string> split;  // unset: validation, or training where no rows are held out
  std::optional<int64_t> most_at_once;
  std::optional<double> time_budget;  // seconds
  int64_t seed = 0;                   // the config's own random_seed
};

// Reads the `hyperopt` section, and adds each KEY=A,B of `grid` as a grid. The same seed draws the same trials.
// A ConfigError lists every problem.
SearchSpace read_space(const ConfigSource& source, const std::vector<std::string>& grid);

// If the sweep ranks by a score of generated answers, makes a trial's config take that score. Unless the config says
// otherwise, the score then also selects each trial's best adapter.
void ask_for_metric(const SearchSpace& space, ConfigSource& source);

// One trial's files. The sweep's processes tell each other of their progress through these alone.
struct TrialFiles {
  TrialFiles(const fs::path& sweep, size_t index);

  // The run's summary, once the trial has finished.
  std::optional<OrderedJson> summary() const;
  std::optional<std::string> failure() const;
  bool settled() const { return summary() || failure(); }

  std::string name;
  fs::path run;
  fs::path config;
  fs::path log;
  fs::path error;
  fs::path claim;  // locked while a worker runs the trial
};

// The folder that a sweep writes, locked by one sweep at a time.
class SweepDirectory {
 public:
  static constexpr int kVersion = 2;

  // `configs` are the trials'. On a resume, finished trials must have their old configs, and failed trials run again.
  // Where the trials' seeds differ, `seed` draws one split for all trials.
  SweepDirectory(const fs::path& path, std::vector<Config> configs, int64_t seed, bool resume);

  const fs::path& path() const { return path_; }
  const std::vector<TrialFiles>& trials() const { return trials_; }

 private:
  fs::path path_;
  std::optional<FileLock> lock_;
  std::vector<TrialFiles> trials_;
};

// A sweep runs in workers: copies of this program, one for each slot. A worker keeps its base loaded between trials.
struct WorkerPlace {
  fs::path sweep;
  size_t trials;
  int slot;
  int slots;
};

// Nothing unless this process is a worker.
std::optional<WorkerPlace> given_worker_place();

// In a worker: runs each trial that no other worker has claimed, logging to the trial's file, until a stop signal.
// `train` returns why a trial failed, or nothing. When `can_run` is false, as after a fatal GPU error, the worker
// returns, and a new process replaces it.
void work_through_trials(const WorkerPlace& place,
                         const std::function<std::optional<std::string>(const TrialFiles&)>& train,
                         const std::function<bool(const TrialFiles&)>& can_run);

// Starts the workers with `arguments`, passes signals on, and replaces a worker that dies or stalls, whose trial has
// then failed. Calls `on_settled` once for each trial that ends. Returns when no worker is left.
void run_workers(const SweepDirectory& directory, int slots, const std::vector<std::string>& arguments,
                 std::optional<double> seconds, double stall_timeout,
                 const std::function<void(size_t trial)>& on_settled);

// How the trials have ended so far, the best first.
class SweepResults {
 public:
  struct Trial {
    size_t index;
    OrderedJson line;  // the trial's parameters, with its summary or else its status and error
    std::optional<double> score;
  };

  SweepResults(const SearchSpace& space, const SweepDirectory& directory);

  static OrderedJson line_of(const SearchSpace& space, const SweepDirectory& directory, size_t index);

  // Whether there is a best trial. Scores over different tokens are shown, but not ranked.
  bool has_best() const { return comparable_ && trials_.front().score; }
  bool comparable() const { return comparable_; }
  size_t count(const std::string& status) const;
  TextRows table() const;
  // Writes hyperopt_statistics.json, results.csv, best_config.yaml and report.html.
  void write() const;

 private:
  void write_statistics() const;
  void write_report() const;

  const SearchSpace& space_;
  const SweepDirectory& directory_;
  std::string split_;
  bool comparable_ = true;
  std::vector<Trial> trials_;
};

}  // namespace finetune
