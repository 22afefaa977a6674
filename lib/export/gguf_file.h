#pragma once

#include <functional>
#include <string>
#include <vector>

#include "export/export.h"

namespace finetune {

// A matrix's values, in float32, once they have been stored in that type.
Tensor as_stored(const Tensor& matrix, StoredType type);

// A float16 or float32 matrix of a GGUF file that llama-quantize wrote, in float32.
Tensor read_gguf_matrix(std::string_view file, const std::string& name);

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

  // `make` is called as the file is written. Vectors stay float32, and rows that Q8_0's blocks do not divide float16.
  void add(const std::string& name, std::vector<int64_t> shape, StoredType type, std::function<Tensor()> make);
  void write(const fs::path& path) const;

 private:
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;
    StoredType type;
    std::function<Tensor()> make;
  };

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

}  // namespace finetune
