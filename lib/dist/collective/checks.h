#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <map>
#include <string>

#include "base/error.h"

// Checks that all ranks make together.
namespace finetune {

class Group;

// Times one all-reduce of `bytes`, checks its sums and logs it, so that a broken link shows at once.
// Returns the seconds; a world of one does nothing.
double time_all_reduce(Group& group, c10::Device device, int64_t bytes);

// The same for an all-gather with `bytes` in all, but it logs nothing.
double time_all_gather(Group& group, c10::Device device, int64_t bytes);

// Connects each rank with the next, and checks that `bytes` arrive whole in both directions.
void check_neighbours(Group& group, c10::Device device, int64_t bytes);

// Checks the sums of all-reduces of several sizes and types. NCCL takes another route for each, with its own buffers.
void check_all_reduces(Group& group, c10::Device device, int64_t most_bytes);

// Unless all ranks give the same names and values (hashes, say), each throws an Error with `code` that says what
// differs on which ranks, and ends with `advice`.
void require_agreement(Group& group, const std::map<std::string, std::string>& values, ExitCode code,
                       const std::string& advice = "Give every machine the same program, config, data and model.");

}  // namespace finetune
