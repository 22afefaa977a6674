#pragma once

#include "adapter/peft.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/identity.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "engine/setup.h"
#include "train/schedule.h"

namespace finetune {

// What prefix sharing will save, estimated from a few steps of the first epoch.
struct SharingForecast {
  std::string description;
  OrderedJson json;
};

// A config, resolved against the model's description and the data. Making a Job reads no weights.
struct Job {
  // `folder` has the model's config.json and tokenizer. `date` is what a chat template may print. `earlier` are the
  // rows that the adapter has been trained on. With `row_length`, synthetic rows of that length stand in for the data.
  Job(const Config& config, const fs::path& folder, const Hardware& hardware, std::time_t date,
      TrainedRows earlier = {}, std::optional<int64_t> row_length = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  Schedule schedule(const GlobalBatch& size) const { return {config.trainer, size, epochs}; }
  std::array<std::pair<const char*, const Packer*>, 3> named_splits() const {
    return {{{"training", &training}, {"validation", &validation}, {"test", &test}}};
  }
  // Warns of held-out rows that were trained on. A set with no other rows is an InputError, unless the run has begun.
  void report_rows_left_out(bool begun) const;
  // Whether the adapter fits only a base that the run itself writes.
  bool changes_base() const;
  // Whether the reference model is the bare base, though the run starts from a trained adapter.
  bool drops_adapter_from_reference() const {
    return config.trainer.preference.base_is_reference && config.adapter.pretrained_adapter_weights;
  }

  // These four are in workload.cpp. `limits` has each rank's memory; `gather_rate` is from Placement::open_links.
  Plan plan(const GlobalBatch& size, const std::vector<int64_t>& limits, const std::vector<Host>& hosts,
            std::optional<double> gather_rate = {}, bool shares_gpu = false) const;
  // The share of their time that data-parallel ranks work rather than wait for the slowest, over the first epoch.
  double balance(const GlobalBatch& size) const;
  // What a training row costs, in units of one token's work in the layers.
  double mean_row_cost(const GlobalBatch& size) const;
  SharingForecast forecast_sharing(const GlobalBatch& size, const Plan& plan) const;

  // These three are in pictures.cpp. The constructor measures the pictures.
  void measure_pictures();
  void report_pictures() const;
  // All ranks call this together. Null without pictures.
  std::shared_ptr<PictureFeatures> prepare_features(const WeightFiles& files, const Placement& place) const;

  const Config& config;
  Config with_chat;  // with the chat settings that the data implied
  fs::path folder;
  Hardware hardware;
  ModelSetup setup;
  PeftAdapter adapter;
  ModelText text;
  TrainedRows trained;  // the earlier rows and this run's
  Splits as_read;
  Splits splits;  // without the held-out rows that are in `trained`
  Packer training;
  Packer validation;
  Packer test;
  Epochs epochs;
  Classes classes;
  PictureLoad pictures;
  CacheSize evaluation_cache;  // if evaluations generate answers
  std::set<int32_t> taught;    // from find_taught_tokens
};

// The special tokens that are part of an answer's text: the `earlier` tokens, and the tokens that this run teaches.
std::set<int32_t> find_taught_tokens(const Job& job, std::set<int32_t> earlier);

// The special tokens in the training rows whose embeddings pretraining seems never to have used, and which the adapter
// does not yet train. LoRA alone could teach the model neither to tell them apart nor to stop on one. An adapter that
// cannot train their embeddings is a ConfigError.
std::vector<int64_t> find_untrained_tokens(const Job& job, const WeightFiles& files);

}  // namespace finetune
