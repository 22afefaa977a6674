// The settings, the log and CUDA's error state.
#include "simulator.h"

#include <cxxabi.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <utility>

namespace simulated {
namespace {

constexpr std::array kCards = {Card{"t4", "Tesla T4", 75, 40, 1024, 65536, 14913},
                               Card{"a100", "NVIDIA A100-SXM4-40GB", 80, 108, 2048, 166912, 40441},
                               Card{"l4", "NVIDIA L4", 89, 58, 1536, 101376, 22563},
                               Card{"h100", "NVIDIA H100 80GB HBM3", 90, 132, 2048, 232448, 81079}};

thread_local cudaError_t last_error = cudaSuccess;
cudaError_t fatal_error = cudaSuccess;

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<std::string> list_in(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> items;
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

Settings read_settings() {
  const auto* card = std::ranges::find(kCards, variable("SIMULATED_GPU", "h100"), &Card::key);
  if (card == kCards.end()) throw std::invalid_argument("SIMULATED_GPU is none of t4, a100, l4 and h100");
  const std::map<std::string, cudaComputeMode> modes = {{"default", cudaComputeModeDefault},
                                                        {"exclusive", cudaComputeModeExclusiveProcess},
                                                        {"mps", cudaComputeModeExclusiveProcess},
                                                        {"prohibited", cudaComputeModeProhibited}};
  const auto mode = modes.find(variable("SIMULATED_GPU_MODE", "default"));
  if (mode == modes.end())
    throw std::invalid_argument("SIMULATED_GPU_MODE is none of default, exclusive, mps and prohibited");
  Settings read{.card = *card,
                .computes = variable("SIMULATED_GPU_COMPUTES", "1") == "1",
                .order = variable("SIMULATED_GPU_LATE", "side") == "main" ? Order::MainLate : Order::SideLate,
                .faults = list_in(variable("SIMULATED_GPU_FAULTS", "")),
                .driver = std::stoi(variable("SIMULATED_GPU_DRIVER", "13000")),
                .mode = mode->second,
                .mps = mode->first == "mps",
                .nccl_bytes = std::stoll(variable("SIMULATED_GPU_NCCL_MIB", "64")) << 20,
                .host_bytes = std::stoll(variable("SIMULATED_GPU_HOST_MIB", "0")) << 20,
                .folder = variable("SIMULATED_GPU_FOLDER", ".")};
  for (const std::string& index : list_in(variable("CUDA_VISIBLE_DEVICES", "0")))
    read.cards.push_back(std::stoi(index));
  return read;
}

std::map<std::string, int64_t>& totals() {
  static auto& all = *new std::map<std::string, int64_t>;
  return all;
}

void append_to_log(const std::string& fields) {
  std::ofstream(settings().folder + "/log.jsonl", std::ios::app)
      << fmt::format("{{\"pid\":{},{}}}\n", getpid(), fields);
}

void log_exit() {
  if (counted("launches") > 0) log_event("exit");
}

}  // namespace

const Settings& settings() {
  static const auto& read = *new Settings(read_settings());
  // Not a destructor of this library, which a child of the tests' fork server would leave out.
  [[maybe_unused]] static const int logs_exit = std::atexit(log_exit);
  return read;
}

bool has_fault(const std::string& name) { return std::ranges::count(settings().faults, name) > 0; }

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

void count(const std::string& name, int64_t amount) {
  const auto held = lock();
  totals()[name] += amount;
}

int64_t counted(const std::string& name) {
  const auto held = lock();
  return totals()[name];
}

void log_event(const std::string& event) {
  const auto held = lock();
  std::string fields = fmt::format(R"("event":"{}")", event);
  for (const auto& [name, total] : totals()) fields += fmt::format(R"(,"{}":{})", name, total);
  append_to_log(fields);
}

void violation(const std::string& what) {
  const auto held = lock();
  static auto& said = *new std::set<std::string>;
  std::string text = what;
  std::ranges::replace_if(
      text, [](char letter) { return letter == '"' || letter == '\\' || letter < ' '; }, ' ');
  if (said.insert(text).second) append_to_log(fmt::format(R"("event":"violation","what":"{}")", text));
}

cudaError_t fail(cudaError_t error, const std::string& why) {
  if (!why.empty()) violation(why);
  return last_error = error;
}

void kill_context() { fatal_error = cudaErrorIllegalAddress; }

cudaError_t context_status() { return fatal_error; }

std::string demangle(const char* name) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name, nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

}  // namespace simulated

cudaError_t cudaPeekAtLastError() {
  return simulated::fatal_error != cudaSuccess ? simulated::fatal_error : simulated::last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  simulated::last_error = cudaSuccess;
  return error;
}
