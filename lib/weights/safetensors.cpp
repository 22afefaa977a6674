#include "weights/safetensors.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/sha256.h"
#include "ops/tensors.h"

namespace finetune {
namespace {

constexpr uint64_t kMostHeaderBytes = 100'000'000;

const std::map<std::string, at::ScalarType>& types_by_name() {
  static const std::map<std::string, at::ScalarType> types = {{"F64", at::kDouble},
                                                              {"F32", at::kFloat},
                                                              {"F16", at::kHalf},
                                                              {"BF16", at::kBFloat16},
                                                              {"I64", at::kLong},
                                                              {"I32", at::kInt},
                                                              {"I16", at::kShort},
                                                              {"I8", at::kChar},
                                                              {"U8", at::kByte},
                                                              {"BOOL", at::kBool},
                                                              {"F8_E4M3", at::kFloat8_e4m3fn},
                                                              {"F8_E5M2", at::kFloat8_e5m2},
                                                              {"F8_E8M0", at::kFloat8_e8m0fnu}};
  return types;
}

std::string type_name(at::ScalarType type) {
  return std::ranges::find(types_by_name(), type, [](const auto& entry) { return entry.second; })->first;
}

[[noreturn]] void damaged(const fs::path& path, const std::string& problem) {
  throw InputError("{}: {}. The file is truncated or damaged: delete it and fetch it again.", path.string(), problem);
}

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> shape;
  uint64_t begin;
  uint64_t end;
};

Entry read_entry(const fs::path& path, const std::string& name, const Json& fields) {
  const auto type = types_by_name().find(fields.at("dtype").get<std::string>());
  if (type == types_by_name().end()) damaged(path, fmt::format("tensor {} has an unknown type", name));
  const auto [begin, end] = fields.at("data_offsets").get<std::array<uint64_t, 2>>();
  Entry entry{name, type->second, fields.at("shape").get<std::vector<int64_t>>(), begin, end};
  uint64_t bytes = c10::elementSize(entry.type);
  int64_t extent = 1;  // an empty tensor's other sizes must not overflow either
  bool sane = entry.shape.size() <= 16 && begin <= end;
  for (const int64_t size : entry.shape) {
    sane = sane && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes) &&
           !__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent);
  }
  if (!sane || bytes != end - begin) damaged(path, fmt::format("the shape and the size of tensor {} disagree", name));
  return entry;
}

// The file's bytes in order. The first part is a view of `header`.
std::vector<std::string_view> file_parts(const NamedTensors& tensors, const Metadata& metadata, std::string& header) {
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  // The widest types first, so that every tensor is aligned.
  std::ranges::stable_sort(ordered, std::greater<>(), [](const auto& named) { return named.second.element_size(); });
  Json fields = {{"__metadata__", metadata}};
  std::vector<std::string_view> parts(1);
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    fields[name] = header_entry(tensor, offset);
    offset += parts.emplace_back(bytes_of(tensor)).size();
  }
  parts.front() = header = header_bytes(fields);
  return parts;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const fs::path& path) : path_(path) {
  const auto mapping = std::make_shared<MappedFile>(path);
  std::string_view bytes = mapping->bytes();
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the weights. Run `git lfs pull` there.", path.string());
  }
  uint64_t header_size = 0;
  if (bytes.size() < sizeof(header_size)) damaged(path, "it has no header");
  std::memcpy(&header_size, bytes.data(), sizeof(header_size));
  bytes.remove_prefix(sizeof(header_size));
  if (header_size > std::min<uint64_t>(bytes.size(), kMostHeaderBytes)) damaged(path, "its header's length is wrong");

  std::vector<Entry> entries;
  try {
    for (const auto& [name, fields] : parse_json(bytes.substr(0, header_size), path.string()).get<Json::object_t>()) {
      if (name != "__metadata__") {
        entries.push_back(read_entry(path, name, fields));
      } else if (!fields.is_null()) {
        metadata_ = fields.get<Metadata>();
      }
    }
  } catch (const Json::exception&) {
    damaged(path, "its header is not that of a safetensors file");
  }
  bytes.remove_prefix(header_size);
  data_ = bytes;

  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair{entry.begin, entry.end}; });
  uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) damaged(path, fmt::format("tensor {} does not follow the one before", entry.name));
    covered = entry.end;
  }
  if (covered != bytes.size()) {
    damaged(path, fmt::format("its header describes {} bytes of tensors, and {} follow", covered, bytes.size()));
  }
  for (const Entry& entry : entries) {
    tensors_[entry.name] = at::from_blob(
        const_cast<char*>(bytes.data()) + entry.begin, entry.shape, [mapping](void*) {}, entry.type);
  }
}

Tensor SafetensorsFile::floats(const std::string& name, at::IntArrayRef shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw InputError("{}: tensor {} is missing. Check that all files come from one model.", path_.string(), name);
  }
  const Tensor& tensor = found->second;
  if (tensor.sizes() != shape || !tensor.is_floating_point() || tensor.element_size() < 2) {
    throw InputError(
        "{}: tensor {} is {} [{}], but the config calls for 16- or 32-bit floats [{}]. Check that all files come from "
        "one model.",
        path_.string(), name, type_name(tensor.scalar_type()), fmt::join(tensor.sizes(), ", "), fmt::join(shape, ", "));
  }
  return tensor;
}

bool SafetensorsFile::holds(const Tensor& view) const { return starts_within(view, data_); }

bool starts_within(const Tensor& view, std::string_view bytes) {
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  return address(view.const_data_ptr()) - address(bytes.data()) < bytes.size();
}

Json header_entry(const Tensor& tensor, size_t offset) {
  return {{"dtype", type_name(tensor.scalar_type())},
          {"shape", tensor.sizes().vec()},
          {"data_offsets", {offset, offset + tensor.nbytes()}}};
}

std::string header_bytes(const Json& header, size_t size) {
  std::string text = header.dump();
  const uint64_t length = ops::round_up(std::max(std::ssize(text), static_cast<ptrdiff_t>(size) - 8), 8);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

std::string_view bytes_of(const Tensor& tensor) {
  ensure(tensor.is_cpu() && tensor.is_contiguous(), "only a contiguous CPU tensor has bytes to read");
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void write_safetensors(const fs::path& path, const NamedTensors& tensors, const Metadata& metadata) {
  std::string header;
  write_file_parts(path, file_parts(tensors, metadata, header));
}

std::string safetensors_sha256(const NamedTensors& tensors, const Metadata& metadata) {
  std::string header;
  Sha256 hash;
  for (const std::string_view part : file_parts(tensors, metadata, header)) hash.add(part);
  return hash.finish();
}

}  // namespace finetune
