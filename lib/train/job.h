#pragma once

#include "adapter/peft.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/trained_rows.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "engine/setup.h"
#include "train/schedule.h"

namespace finetune {

// What a config comes to once the model's description and the data are read, before any weight is.
struct Job {
  // `folder` has the model's config.json and tokenizer. `date` is what a chat template may print. `earlier` are the
  // rows that the adapter has been trained on. With `row_length`, the data is not read, and rows of that length stand
  // in for it.
  Job(const Config& config, const fs::path& folder, const Hardware& hardware, std::time_t date,
      TrainedRows earlier = {}, std::optional<int64_t> row_length = {});

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  Schedule schedule(const UpdateSize& size) const { return {config.trainer, size, epochs}; }
  // `gather_rate` is from Placement::open_links.
  Plan plan(const UpdateSize& size, const std::vector<int64_t>& limits, int64_t host_limit,
            std::optional<double> gather_rate = {}, bool shares_gpu = false) const;
  // The share of their time that data-parallel ranks work rather than wait for the slowest, by the first epoch's costs.
  double balance(const UpdateSize& size) const;
  // Says how many held-out rows were trained on. A set with no others is an InputError, unless the run has begun.
  void report_rows_left_out(bool begun) const;
  // Those counts, by split.
  OrderedJson rows_left_out() const;
  // Whether the adapter fits only a base of the run's own making.
  bool changes_base() const;
  // Whether the reference is the bare base, though the run starts from a trained adapter.
  bool drops_adapter_from_reference() const {
    return config.trainer.preference.base_is_reference && config.adapter.pretrained_adapter_weights;
  }
  // The config, with the chat settings that the data implied.
  Config settled_config() const;

  const Config& config;
  Hardware hardware;
  ModelSetup setup;
  PeftAdapter adapter;
  ModelText text;
  Splits as_read;
  TrainedRows trained;  // once this run is done
  Splits splits;        // without the held-out rows that are among those
  Packer training;
  Packer validation;
  Packer test;
  Epochs epochs;
  Classes classes;
  std::set<int32_t> taught;  // special tokens that belong to answers; `train` fills them in
};

// The ranks that each take their own rows.
int count_replicas(const BackendConfig& backend, int ranks);

}  // namespace finetune
