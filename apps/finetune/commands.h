#pragma once

#include "base/error.h"
#include "config/config.h"
#include "options.h"

// Each command returns its exit code, or throws an Error that carries one. load_config(options.config) gives the
// config.
namespace finetune {

int run_train(const Options& options);
int run_init(const Options& options);
int run_validate(const Options& options);
int run_preview(const Options& options);
int run_evaluate(const Options& options);
int run_predict(const Options& options);
int run_serve(const Options& options);
int run_export(const Options& options);
int run_sweep(const Options& options);
int run_compare(const Options& options);
int run_download(const Options& options);
int run_doctor(const Options& options);

// `validate --plan`, once the config is checked. All that goes to standard output is this function's.
int run_plan(const Options& options, const Config& config);

}  // namespace finetune
