#pragma once

#include "train/job.h"

// What prefix sharing will save, judged by a few of the first epoch's updates.
namespace finetune {

class UpdateSample {
 public:
  UpdateSample(const Packer& packer, Schedule schedule, int replicas);

  // The training rows' part of what a plan must serve. It refers to this sample.
  Workload workload() const;
  // The share of the rows' tokens that is computed, in passes of that size.
  double computed_share(int64_t pass_tokens) const;

 private:
  int64_t computed_tokens(const RowList& share, int64_t pass_tokens) const;

  const Packer& packer_;
  int64_t rows_per_rank_;
  std::vector<RowList> shares_;  // each is one rank's rows in one update
  int64_t examples_ = 0;         // in all those rows
  int64_t tokens_ = 0;
};

struct SharingForecast {
  double computed_share;
  double computed_share_if_grouped;  // under trainer.group_by_prefix
  std::string limit;                 // why some rows share nothing, if any are barred from it
  bool off;                          // all are

  std::string describe() const;
  OrderedJson to_json() const;
};

SharingForecast forecast_sharing(const Job& job, const UpdateSize& size, const Plan& plan);

}  // namespace finetune
