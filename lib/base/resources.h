#pragma once

#include <cstdint>

#include "base/files.h"

// What this process may use of the machine, with its control group's limits obeyed.
namespace finetune {

// `root` is where /proc and /sys are found.
int usable_cores(const fs::path& root = "/");
int64_t available_memory(const fs::path& root = "/");

int64_t peak_resident_memory();

}  // namespace finetune
