#pragma once

#include <sys/types.h>

#include <functional>
#include <span>

#include "base/files.h"
#include "config/config.h"

namespace finetune {

// The user's reward function: a program that reads a line for each answer, and writes a line with its reward.
// It and its children end with this, or with this process, however that ends.
class RewardCommand {
 public:
  explicit RewardCommand(RewardCommandConfig settings);
  RewardCommand(const RewardCommand&) = delete;
  RewardCommand& operator=(const RewardCommand&) = delete;
  ~RewardCommand();

  // One that dies, hangs, or writes anything but finite numbers or null (which gives NaN) is an InputError. Nothing
  // once `interrupted`.
  std::optional<std::vector<double>> score(std::span<const std::string> lines,
                                           const std::function<bool()>& interrupted);

 private:
  bool receive();
  static double parse(std::string_view line, std::string_view given);
  [[noreturn]] static void fail(const std::string& what, std::string_view given);

  RewardCommandConfig settings_;
  pid_t group_ = 0;
  Descriptor to_;
  Descriptor from_;
  Descriptor lifeline_;  // whose closing ends them
  std::string received_;
};

}  // namespace finetune
