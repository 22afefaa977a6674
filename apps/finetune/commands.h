#pragma once

#include "base/error.h"
#include "options.h"

// Each command returns its exit code, or throws an Error that carries one.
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

}  // namespace finetune
