#pragma once

#include "export/export.h"

// What refuses an export before any work.
namespace finetune {

// The choices, and the program that they need. The base need not have been fetched.
void check_request(const TrainedRun& run, const ExportRequest& request);

// That writing the output destroys nothing but, if asked, an earlier export.
void check_output(const TrainedRun& run, const ExportRequest& request);

}  // namespace finetune
