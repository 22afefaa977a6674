#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "base/files.h"
#include "run/choices.h"

namespace finetune {

using at::Tensor;

struct StoredTypeTraits {
  const char* name;
  at::ScalarType dtype;  // of the values, or of Q8_0's codes
  uint32_t ggml_type;    // a GGUF tensor's
  uint32_t file_type;    // general.file_type
};

const StoredTypeTraits& traits_of(StoredType type);

// The matrix in float32, after rounding to `type`.
Tensor as_stored(const Tensor& matrix, StoredType type);

// Version 3 of llama.cpp's file format: typed keys, a list of tensors, then their data.
class GgufFile {
 public:
  // For uint32_t, int32_t, float, bool and std::string, and vectors of them.
  template <typename T>
  void set(const std::string& key, const T& value) {
    ++keys_;
    append(metadata_, key);
    append(metadata_, type_of(value));
    append(metadata_, value);
  }

  // write() calls `make`. A vector stays float32. Q8_0 becomes float16 for rows that are not whole blocks.
  void add(const std::string& name, std::vector<int64_t> shape, StoredType type, std::function<Tensor()> make);
  void write(const fs::path& path) const;

 private:
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;
    StoredType type;
    std::function<Tensor()> make;
  };

  // GGUF's number for the type. 9 is a list.
  template <typename T>
  static uint32_t type_of(const T& /*value*/) {
    if (std::is_same_v<T, uint32_t>) return 4;
    if (std::is_same_v<T, int32_t>) return 5;
    if (std::is_same_v<T, float>) return 6;
    if (std::is_same_v<T, bool>) return 7;
    return std::is_same_v<T, std::string> ? 8 : 9;
  }

  template <typename T>
  static void append(std::string& bytes, const T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    } else {
      if constexpr (!std::is_same_v<T, std::string>) append(bytes, type_of(typename T::value_type()));
      append<uint64_t>(bytes, value.size());
      for (const auto& item : value) append(bytes, item);
    }
  }

  std::string header() const;

  uint64_t keys_ = 0;
  std::string metadata_;
  std::vector<Entry> entries_;
};

// llama.cpp's llama-quantize makes the GGUF types that finetune does not write itself. If the program is not on PATH,
// or fails, these two throw a MachineError.
fs::path find_llama_quantize();
void run_llama_quantize(const fs::path& from, const fs::path& to, const std::string& type,
                        const std::vector<std::string>& options = {});

}  // namespace finetune
