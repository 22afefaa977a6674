#include "objective/reference.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>

#include <cmath>
#include <cstring>

#include "objective/evaluation.h"

namespace finetune {
namespace {

constexpr std::string_view kSumsPrefix = "reference_scores/";

}  // namespace

Reference::Reference(PassRunner& runner) : runner_(runner), adapter_(at::empty_like(runner.model().parameters())) {}

std::optional<ValuesByExample> Reference::score(const Packer& packer, std::span<const int64_t> rows, PassMode mode,
                                                double temperature) {
  if (rows.empty()) return ValuesByExample();
  runner_.model().swap_parameters(adapter_);
  std::optional<ValuesByExample> values = runner_.score(packer, rows, mode, temperature);
  runner_.model().swap_parameters(adapter_);
  return values;
}

const std::vector<double>* Reference::sums(const std::string& name, const Packer& packer, std::span<const int64_t> rows,
                                           PassMode mode) {
  std::vector<double>& known = sums_[name];
  if (std::ssize(known) != packer.examples().size()) known.assign(packer.examples().size(), NAN);
  RowList fresh;
  std::ranges::copy_if(rows, std::back_inserter(fresh), [&](int64_t row) { return std::isnan(known[row]); });
  const std::optional<ValuesByExample> values = score(packer, fresh, mode);
  if (!values) return nullptr;
  for (const auto& [example, own] : *values) known[example] = total_of(own.log_probabilities);
  return &known;
}

NamedTensors Reference::state() const {
  NamedTensors tensors;
  for (const auto& [name, known] : sums_) tensors[std::string(kSumsPrefix) + name] = at::tensor(known, at::kDouble);
  return tensors;
}

// Rank 0 sends each name and then its sums, and ends with an empty name.
void Reference::restore(const SafetensorsFile* file) {
  Group& group = runner_.group();
  NamedTensors stored = file != nullptr ? file->tensors() : NamedTensors();
  std::erase_if(stored, [](const auto& entry) { return !entry.first.starts_with(kSumsPrefix); });
  while (true) {
    const std::string key = group.broadcast_text(stored.empty() ? "" : stored.begin()->first);
    if (key.empty()) return;
    const auto own = stored.extract(key);
    const std::string bytes = group.broadcast_text(own ? std::string(bytes_of(own.mapped())) : "");
    std::vector<double>& known = sums_[key.substr(kSumsPrefix.size())];
    known.resize(bytes.size() / sizeof(double));
    std::memcpy(known.data(), bytes.data(), bytes.size());
  }
}

}  // namespace finetune
