#pragma once

#include <functional>
#include <memory>

#include "arch/gguf_header.h"

// GGUF, llama.cpp's file format, in versions 2 and 3: typed keys, a list of tensors, and then the tensors' data.
namespace finetune {

// One of a model's files, on this machine or on the hub.
struct GgufPart {
  std::string name;  // for messages
  uint64_t size = 0;
  std::function<std::string(uint64_t offset, uint64_t count)> read;  // is asked only for bytes within the size
};

GgufPart mapped_gguf_part(const fs::path& path, const std::shared_ptr<const MappedFile>& file);

// What the headers of a model's files say together.
struct GgufContents {
  Json keys;  // the first file's
  GgufTensors tensors;
  std::string digest;  // of the headers
};

// A truncated or damaged file is an InputError. Each tensor of a known type lies within its file.
GgufContents read_gguf(const std::vector<GgufPart>& parts);

// A type whose rows are made of blocks, each of so many weights in so many bytes. A plain type's block is one weight.
struct GgufType {
  std::string name;
  int64_t weights = 0;  // 0 for a type that we cannot read
  int64_t bytes = 0;

  bool is_plain() const { return weights == 1; }
};

enum GgufPlainType : uint32_t { kGgufFloat32 = 0, kGgufFloat16 = 1, kGgufBFloat16 = 30 };

GgufType gguf_type(uint32_t number);

}  // namespace finetune
