// Prints what the data library makes of a config, for the Python tests. It starts faster than the whole program.
//   data_driver splits CONFIG    data_driver rows CONFIG    data_driver order ROWS SEED EPOCH
//   data_driver ranks CONFIG: spools the pipes, then runs `splits` in two child processes, one after the other

#include <fmt/ranges.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arch/model_text.h"
#include "base/error.h"
#include "config/load.h"
#include "data/dataset.h"
#include "data/order.h"
#include "data/read/sources.h"

namespace finetune {
namespace {

void print(const Examples& examples) {
  fmt::print("[");
  for (int64_t i = 0; i < examples.size(); ++i) {
    fmt::print(R"({}{{"input_ids": [{}], "labels": [{}]}})", i == 0 ? "" : ", ", fmt::join(examples[i].input_ids, ", "),
               fmt::join(examples[i].labels, ", "));
  }
  fmt::print("]\n");
}

void run_as_rank(const std::string& config) {
  if (fork() == 0) {
    close(STDIN_FILENO);
    execl("/proc/self/exe", "data_driver", "splits", config.c_str(), nullptr);
    _exit(1);
  }
  int status = 0;
  ensure(wait(&status) > 0 && status == 0, "the rank succeeds");
}

RowList epoch_order(int64_t rows, int64_t seed, int64_t epoch) {
  const std::vector<int32_t> ids = {1, 2};
  ExamplesBuilder examples;
  for (int64_t row = 0; row < rows; ++row) examples.add({ids, ids});
  const Prefixes prefixes(std::move(examples).finish(), [](const Example&) { return 0; });
  const Config config{.random_seed = seed, .trainer = {.should_shuffle = true}};
  return Epochs(config, prefixes).order(epoch, 1, /*grouped=*/false);
}

void run(const std::vector<std::string>& words) {
  const std::string& command = words.at(1);
  if (command == "order") {
    const auto order = epoch_order(std::stol(words.at(2)), std::stol(words.at(3)), std::stol(words.at(4)));
    fmt::print("[{}]\n", fmt::join(order, ", "));
    return;
  }
  const Config config = check_config({words.at(2)}).config;
  const Architecture architecture = read_architecture(config.base_model, config.model_parameters);
  const ModelText model = model_text(architecture, config);
  if (command == "rows") {
    print(load_rows(config, model, std::nullopt).examples);
  } else if (command == "ranks") {
    spool_pipes(config);
    run_as_rank(words[2]);
    run_as_rank(words[2]);
  } else {
    const Splits splits = load_splits(config, model);
    for (const Examples& examples : {splits.training, splits.validation, splits.test}) print(examples);
  }
}

}  // namespace
}  // namespace finetune

int main(int count, char** words) {
  try {
    finetune::run({words, words + count});
    return 0;
  } catch (const finetune::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return static_cast<int>(error.code());
  }
}
