#include "export/gguf_file.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "base/error.h"
#include "base/progress.h"

namespace finetune {
namespace {

constexpr int64_t kAlignment = 32;
constexpr int64_t kQ8Block = 32;  // weights, after their float16 scale
constexpr int64_t kRowsAtOnce = 1024;

uint32_t ggml_type(StoredType type) {
  constexpr std::array<uint32_t, 4> kNumbers = {0, 1, 30, 8};
  return kNumbers.at(static_cast<size_t>(type));
}

int64_t size_in_bytes(int64_t count, StoredType type) {
  if (type == StoredType::Q8) return count / kQ8Block * (kQ8Block + 2);
  return count * (type == StoredType::Float32 ? 4 : 2);
}

Tensor encode(const Tensor& values, StoredType type) {
  if (type == StoredType::Float32) return values.to(at::kFloat).contiguous();
  if (type != StoredType::Q8) return values.to(type == StoredType::Float16 ? at::kHalf : at::kBFloat16).contiguous();
  const Tensor blocks = values.to(at::kFloat).reshape({-1, kQ8Block});
  const Tensor scales = blocks.abs().amax(1, /*keepdim=*/true) / 127;
  // As ggml does: times the reciprocal, with halves rounded away from zero. A 4-bit base has many values near a half.
  const Tensor scaled = blocks * scales.clamp_min(1e-30).reciprocal_();
  const Tensor codes = scaled.trunc().add_(scaled.frac().mul_(2).trunc_()).to(at::kChar);
  return at::cat({scales.to(at::kHalf).view(at::kChar), codes}, 1);
}

std::string padding_after(int64_t bytes) {
  std::string zeros(ops::round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

}  // namespace

void GgufFile::add(const std::string& name, std::vector<int64_t> shape, StoredType type, std::function<Tensor()> make) {
  if (type == StoredType::Q8 && shape.back() % kQ8Block != 0) type = StoredType::Float16;
  if (shape.size() == 1) type = StoredType::Float32;
  entries_.push_back({name, std::move(shape), type, std::move(make)});
}

std::string GgufFile::header() const {
  std::string bytes = "GGUF";
  append<uint32_t>(bytes, 3);
  append<uint64_t>(bytes, entries_.size());
  append(bytes, keys_);
  bytes += metadata_;
  int64_t offset = 0;
  for (const Entry& entry : entries_) {
    append(bytes, entry.name);
    append<uint32_t>(bytes, entry.shape.size());
    for (size_t i = entry.shape.size(); i > 0; --i) append(bytes, entry.shape[i - 1]);  // the innermost first
    append(bytes, ggml_type(entry.type));
    append(bytes, offset);
    offset += ops::round_up(size_in_bytes(c10::multiply_integers(entry.shape), entry.type), kAlignment);
  }
  return bytes + padding_after(std::ssize(bytes));
}

void GgufFile::write(const fs::path& path) const {
  AppendedFile file(path);
  file.append(header());
  ProgressBar progress("writing the model", std::ssize(entries_));
  int64_t done = 0;
  for (const Entry& entry : entries_) {
    const Tensor tensor = entry.make();
    ensure(tensor.sizes() == entry.shape, "a tensor has the shape that the header gave it");
    ops::for_chunks(tensor.size(0), kRowsAtOnce,
                    [&](ops::RowRange rows) { file.append(bytes_of(encode(rows(tensor), entry.type))); });
    file.append(padding_after(size_in_bytes(tensor.numel(), entry.type)));
    progress.update(++done);
  }
  file.sync();
}

}  // namespace finetune
