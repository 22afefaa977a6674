#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "base/json.h"

namespace finetune {

using at::Tensor;
using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

// A mapped file. A truncated or inconsistent file is an InputError.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const fs::path& path);

  const fs::path& path() const { return path_; }
  const Metadata& metadata() const { return metadata_; }
  // Read-only views, which keep the mapping alive.
  const NamedTensors& tensors() const { return tensors_; }
  // An InputError unless the tensor exists, holds floating-point numbers and has `shape`.
  Tensor floats(const std::string& name, at::IntArrayRef shape) const;
  bool holds(const Tensor& view) const;

 private:
  fs::path path_;
  std::string_view data_;
  Metadata metadata_;
  NamedTensors tensors_;
};

// The bytes of a contiguous CPU tensor.
std::string_view bytes_of(const Tensor& tensor);
bool starts_within(const Tensor& view, std::string_view bytes);

// A tensor's entry in a header, for data that starts at `offset`.
Json header_entry(const Tensor& tensor, size_t offset);
// The start of a file: a length and the header, padded to at least `size` bytes in all.
std::string header_bytes(const Json& header, size_t size = 0);

// Writes the file whole or not at all. The tensors are contiguous and on the CPU.
void write_safetensors(const fs::path& path, const NamedTensors& tensors, const Metadata& metadata);
// The hash of the file that write_safetensors would write.
std::string safetensors_sha256(const NamedTensors& tensors, const Metadata& metadata);

}  // namespace finetune
