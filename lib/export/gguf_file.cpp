#include "export/gguf_file.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <cstring>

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

StoredType type_for_rows(int64_t length, StoredType type) {
  return type == StoredType::Q8 && length % kQ8Block != 0 ? StoredType::Float16 : type;
}

// Walks a file's header.
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view bytes) : rest_(bytes) {}

  size_t left() const { return rest_.size(); }
  std::string_view text() { return take(number<uint64_t>()); }

  template <typename T>
  T number() {
    T value{};
    std::ranges::copy(take(sizeof(T)), reinterpret_cast<char*>(&value));
    return value;
  }

  void skip_value(uint32_t type) {
    constexpr std::array kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};  // 8 is a string, and 9 a list
    if (type != 9) return void(type == 8 ? text() : take(kBytes.at(type)));
    const auto item_type = number<uint32_t>();
    for (auto count = number<uint64_t>(); count > 0; --count) skip_value(item_type);
  }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) throw MachineError("llama-quantize wrote a file that ends early. Check the disk.");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view rest_;
};

std::string padding_after(int64_t bytes) {
  std::string zeros(ops::round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

}  // namespace

Tensor as_stored(const Tensor& matrix, StoredType type) {
  type = type_for_rows(matrix.size(1), type);
  const Tensor stored = encode(matrix, type);
  if (type != StoredType::Q8) return stored.to(at::kFloat);
  const Tensor scales = stored.slice(1, 0, 2).contiguous().view(at::kHalf).to(at::kFloat);
  return (stored.slice(1, 2) * scales).view(matrix.sizes());
}

Tensor read_gguf_matrix(std::string_view file, const std::string& name) {
  HeaderReader header(file);
  header.number<uint64_t>();  // "GGUF" and the version
  const auto tensors = header.number<uint64_t>();
  for (auto keys = header.number<uint64_t>(); keys > 0; --keys) {
    header.text();
    header.skip_value(header.number<uint32_t>());
  }
  std::vector<int64_t> shape;
  uint32_t type = 0;
  size_t offset = 0;
  for (uint64_t index = 0; index < tensors; ++index) {
    const bool wanted = header.text() == name;
    std::vector<int64_t> sizes(header.number<uint32_t>());
    for (size_t i = sizes.size(); i > 0; --i) sizes[i - 1] = header.number<int64_t>();
    const std::tuple entry{sizes, header.number<uint32_t>(), header.number<uint64_t>()};
    if (wanted) std::tie(shape, type, offset) = entry;
  }
  const bool half = type == ggml_type(StoredType::Float16);
  offset += ops::round_up(static_cast<int64_t>(file.size() - header.left()), kAlignment);
  const Tensor matrix = at::empty(shape, half ? at::kHalf : at::kFloat);
  if (shape.size() != 2 || (!half && type != ggml_type(StoredType::Float32)) || offset + matrix.nbytes() > file.size())
    throw MachineError("llama-quantize did not write {} in float16.", name);
  std::memcpy(matrix.data_ptr(), file.data() + offset, matrix.nbytes());
  return matrix.to(at::kFloat);
}

void GgufFile::add(const std::string& name, std::vector<int64_t> shape, StoredType type, std::function<Tensor()> make) {
  type = shape.size() == 1 ? StoredType::Float32 : type_for_rows(shape.back(), type);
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
