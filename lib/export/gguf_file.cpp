#include "export/gguf_file.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/process.h"
#include "base/strings.h"
#include "ops/tensors.h"
#include "weights/safetensors.h"

namespace finetune {

namespace {

constexpr int64_t kAlignment = 32;
constexpr int64_t kQ8Block = 32;  // a Q8_0 block is a float16 scale and this many int8 codes
constexpr int64_t kRowsAtOnce = 1024;

int64_t size_in_bytes(int64_t count, StoredType type) {
  if (type == StoredType::Q8) return count / kQ8Block * (kQ8Block + 2);
  return count * (type == StoredType::Float32 ? 4 : 2);
}

Tensor encode(const Tensor& values, StoredType type) {
  if (type != StoredType::Q8) return values.to(traits_of(type).dtype).contiguous();
  const Tensor blocks = values.to(at::kFloat).reshape({-1, kQ8Block});
  const Tensor scales = blocks.abs().amax(1, /*keepdim=*/true) / 127;
  // Like ggml, multiplies by the reciprocal and rounds halves away from zero. A 4-bit base has many values near a half.
  const Tensor scaled = blocks * scales.clamp_min(1e-30).reciprocal_();
  const Tensor codes = scaled.trunc().add_(scaled.frac().mul_(2).trunc_()).to(at::kChar);
  return at::cat({scales.to(at::kHalf).view(at::kChar), codes}, 1);
}

StoredType type_for_rows(int64_t length, StoredType type) {
  return type == StoredType::Q8 && length % kQ8Block != 0 ? StoredType::Float16 : type;
}

std::string padding_after(int64_t bytes) {
  std::string zeros(ops::round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

}  // namespace

const StoredTypeTraits& traits_of(StoredType type) {
  static constexpr std::array<StoredTypeTraits, 4> kTypes = {{{"float32", at::kFloat, 0, 0},
                                                              {"float16", at::kHalf, 1, 1},
                                                              {"bfloat16", at::kBFloat16, 30, 32},
                                                              {"q8_0", at::kChar, 8, 7}}};
  return kTypes.at(static_cast<size_t>(type));
}

Tensor as_stored(const Tensor& matrix, StoredType type) {
  type = type_for_rows(matrix.size(1), type);
  const Tensor stored = encode(matrix, type);
  if (type != StoredType::Q8) return stored.to(at::kFloat);
  const Tensor scales = stored.slice(1, 0, 2).contiguous().view(at::kHalf).to(at::kFloat);
  return (stored.slice(1, 2) * scales).view(matrix.sizes());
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
    append(bytes, traits_of(entry.type).ggml_type);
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
    const Tensor matrix = tensor.reshape({-1, tensor.size(-1)});
    ops::for_chunks(matrix.size(0), kRowsAtOnce,
                    [&](ops::RowRange rows) { file.append(bytes_of(encode(rows(matrix), entry.type))); });
    file.append(padding_after(size_in_bytes(tensor.numel(), entry.type)));
    progress.update(++done);
  }
  file.sync();
}

fs::path find_llama_quantize() {
  for (const std::string& folder : split(environment("PATH").value_or(""), ':')) {
    fs::path program = fs::path(folder) / "llama-quantize";
    if (!folder.empty() && access(program.c_str(), X_OK) == 0) return program;
  }
  throw MachineError(
      "--dtype: this type needs llama-quantize, which is not on PATH. Install llama.cpp, or choose q8_0 or float16.");
}

void run_llama_quantize(const fs::path& from, const fs::path& to, const std::string& type,
                        const std::vector<std::string>& options) {
  constexpr size_t kBytesShown = 600;
  constexpr const char* kFix = "Choose --dtype q8_0 or float16, which do not need llama-quantize.";
  const fs::path program = find_llama_quantize();
  std::vector<std::string> arguments = {program, from, to, type};
  arguments.insert(arguments.begin() + 1, options.begin(), options.end());
  const Staged log(from.string() + ".log");
  const Descriptor output(open(log.path().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  if (!output) throw MachineError("{}: cannot write. Check the folder and its permissions.", log.path().string());
  Process child({program, arguments, {}, {{STDOUT_FILENO, output.get()}, {STDERR_FILENO, output.get()}}}, kFix);
  if (child.wait() == 0 && fs::exists(to)) return;
  const std::string printed = read_file(log.path());
  throw MachineError("{} failed. {} Its output ends:\n{}", program.string(), kFix,
                     printed.substr(printed.size() - std::min(printed.size(), kBytesShown)));
}

}  // namespace finetune
