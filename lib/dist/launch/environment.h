#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace finetune {

// What the launcher hands to a worker, beside torchrun's RANK, WORLD_SIZE and so on.
constexpr const char* kReportVariable = "FINETUNE_REPORT_FD";      // a file for the worker's Outcome
constexpr const char* kListenerVariable = "FINETUNE_LISTENER_FD";  // rank 0's socket, bound already
constexpr const char* kRestartVariable = "FINETUNE_RESTART_COUNT";
constexpr const char* kRunVariable = "FINETUNE_RUN";

constexpr int kLastPort = 65535;

// Anything but a whole number is a ConfigError that names `source`.
int parse_integer(std::string_view text, std::string_view source);
std::optional<int> integer_variable(const char* name);

}  // namespace finetune
