#include "gguf/reader.h"

#include <algorithm>
#include <cmath>

#include "base/sha256.h"
#include "base/strings.h"
#include "kernels/packed.h"

namespace finetune {
namespace {

constexpr uint64_t kMostHeaderBytes = 256 * kMiB;
constexpr uint64_t kMostValues = 1 << 23;  // in all keys. The largest vocabularies have a million
constexpr uint32_t kMostDimensions = 4;

enum class ValueType : uint32_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, List, U64, I64, F64 };

[[noreturn]] void refuse_damaged(const std::string& name, const std::string& problem) {
  throw InputError("{}: {}. The file is truncated or damaged: delete it and fetch it again.", name, problem);
}

// Walks one file's header, which is read in pieces that double.
class HeaderWalker {
 public:
  explicit HeaderWalker(const GgufPart& part) : part_(part) {}

  [[noreturn]] void fail(const std::string& problem) const { refuse_damaged(part_.name, problem); }
  std::string_view walked() const { return std::string_view(bytes_).substr(0, position_); }
  std::string text() { return std::string(take(number<uint64_t>())); }

  template <typename T>
  T number() {
    T value{};
    std::ranges::copy(take(sizeof(T)), reinterpret_cast<char*>(&value));
    return value;
  }

  Json value(const std::string& key) {
    const auto type = number<ValueType>();
    if (type == ValueType::F32) return shortest(number<float>(), key);
    if (type != ValueType::List) return item(type, key);
    const auto item_type = number<ValueType>();
    Json list = Json::array();
    for (auto count = number<uint64_t>(); count > 0; --count) list.push_back(item(item_type, key));
    return list;
  }

 private:
  std::string_view take(uint64_t count) {
    if (count > part_.size - position_) fail("it ends within its header");
    if (count > kMostHeaderBytes - position_) fail("its header is implausibly large");
    if (const uint64_t end = position_ + count; end > bytes_.size()) {
      const uint64_t wanted = std::min(part_.size, std::max({end, 2 * bytes_.size(), kMiB}));
      bytes_ += part_.read(bytes_.size(), wanted - bytes_.size());
    }
    return std::string_view(bytes_).substr(std::exchange(position_, position_ + count), count);
  }

  // The decimal that the number was converted from: 1e-05, and not 9.999999747e-06.
  Json shortest(float value, const std::string& key) {
    count_value();
    if (!std::isfinite(value) && !key.starts_with("general.")) fail(fmt::format("`{}` is {}", key, value));
    return spelled_number<double>(fmt::format("{}", value)).value_or(value);
  }

  void count_value() {
    if (++values_ > kMostValues) fail("its header is implausibly large");
  }

  Json item(ValueType type, const std::string& key) {
    count_value();
    switch (type) {
      case ValueType::U8:
        return number<uint8_t>();
      case ValueType::I8:
        return number<int8_t>();
      case ValueType::U16:
        return number<uint16_t>();
      case ValueType::I16:
        return number<int16_t>();
      case ValueType::U32:
        return number<uint32_t>();
      case ValueType::I32:
        return number<int32_t>();
      case ValueType::U64:
        return number<uint64_t>();
      case ValueType::I64:
        return number<int64_t>();
      case ValueType::F32:
        return number<float>();
      case ValueType::F64:
        return number<double>();
      case ValueType::Bool:
        return number<uint8_t>() != 0;
      case ValueType::String:
        return text();
      default:
        fail(fmt::format("`{}` has a value of the unknown type {}", utf8_prefix(key, 100), fmt::underlying(type)));
    }
  }

  const GgufPart& part_;
  std::string bytes_;
  uint64_t position_ = 0;
  uint64_t values_ = 0;
};

void check_signature(const GgufPart& part) {
  const std::string start = part.read(0, std::min<uint64_t>(part.size, 32));
  if (start.starts_with("version https://git-lfs"))
    throw InputError("{}: this is a Git LFS pointer, not the model. Run `git lfs pull` there.", part.name);
  if (start.size() < 4) refuse_damaged(part.name, "it has no header");
  if (!start.starts_with("GGUF")) {
    throw InputError("{}: this is not a GGUF file. For a model in the Transformers format, name its folder.",
                     part.name);
  }
}

std::pair<std::string, GgufTensor> read_tensor_entry(HeaderWalker& header) {
  std::string name = header.text();
  const auto dimensions = header.number<uint32_t>();
  if (dimensions > kMostDimensions) header.fail(fmt::format("a tensor has {} dimensions", dimensions));
  GgufTensor tensor{.shape = std::vector<int64_t>(dimensions)};
  for (size_t i = dimensions; i > 0; --i) tensor.shape[i - 1] = header.number<int64_t>();
  tensor.type = header.number<uint32_t>();
  tensor.offset = header.number<uint64_t>();
  return {std::move(name), std::move(tensor)};
}

// 0 for an unknown type.
uint64_t bytes_of_tensor(const HeaderWalker& header, const std::string& name, const GgufTensor& tensor) {
  int64_t weights = 1;
  for (const int64_t size : tensor.shape) {
    if (size < 1 || __builtin_mul_overflow(weights, size, &weights) || weights > int64_t{1} << 50)
      header.fail(fmt::format("tensor {} has an impossible shape", name));
  }
  const GgufType type = gguf_type(tensor.type);
  if (type.weights == 0) return 0;
  if ((tensor.shape.empty() ? 1 : tensor.shape.back()) % type.weights != 0)
    header.fail(fmt::format("the rows of tensor {} are not whole blocks of {}", name, type.name));
  return weights / type.weights * type.bytes;
}

// Moves the offsets from the data's start to the file's. The tensors may lie in any order, but never overlap.
void place_tensors(const HeaderWalker& header, uint64_t file_size, const Json& alignment, GgufTensors& tensors) {
  const uint64_t unit = alignment.is_number_unsigned() ? alignment.get<uint64_t>() : 0;
  if (unit < 8 || unit > kMostHeaderBytes || unit % 8 != 0) header.fail("`general.alignment` is no multiple of 8");
  const uint64_t start = (header.walked().size() + unit - 1) / unit * unit;
  std::multimap<uint64_t, GgufTensors::value_type*> by_offset;
  for (auto& entry : tensors) by_offset.emplace(entry.second.offset, &entry);
  uint64_t end = 0;
  for (const auto& [offset, entry] : by_offset) {
    auto& [name, tensor] = *entry;
    if (offset < end || offset % unit != 0 || offset > uint64_t{1} << 60)
      header.fail(fmt::format("tensor {} has an impossible offset", name));
    end = offset + bytes_of_tensor(header, name, tensor);
    tensor.offset += start;
  }
  if (!tensors.empty() && start + end > file_size)
    header.fail(fmt::format("its header describes {} bytes, and it has {}", start + end, file_size));
}

GgufContents read_one_part(const GgufPart& part) {
  check_signature(part);
  HeaderWalker header(part);
  header.number<uint32_t>();
  if (const auto version = header.number<uint32_t>(); version != 2 && version != 3) {
    throw InputError("{}: {} is not supported, only the little-endian versions 2 and 3. Convert the model again.",
                     part.name, version % 0x10000 == 0 ? "big-endian GGUF" : fmt::format("GGUF version {}", version));
  }
  GgufContents contents{.keys = Json::object()};
  const auto tensors = header.number<uint64_t>();
  for (auto keys = header.number<uint64_t>(); keys > 0; --keys) {
    const std::string key = header.text();
    if (!contents.keys.emplace(key, header.value(key)).second) header.fail(fmt::format("`{}` is there twice", key));
  }
  for (uint64_t index = 0; index < tensors; ++index) {
    const auto [entry, is_new] = contents.tensors.insert(read_tensor_entry(header));
    if (!is_new) header.fail(fmt::format("tensor {} is there twice", entry->first));
  }
  place_tensors(header, part.size, contents.keys.value("general.alignment", Json(32U)), contents.tensors);
  contents.digest = sha256(header.walked());
  return contents;
}

// A file that was merged from parts has a split.count of 0.
void check_place_in_split(const GgufPart& part, const Json& keys, size_t index, size_t count) {
  const Json stated = keys.value("split.count", Json(0));
  const Json number = keys.value("split.no", Json(0));
  if ((stated == count || (stated == 0 && count == 1)) && number == index) return;
  throw InputError(
      "{}: split.no is {} and split.count is {}, but by its name this is file {} of {}. Keep a split model's files in "
      "one folder, under names such as NAME-00001-of-00003.gguf.",
      part.name, dump_json(number), dump_json(stated), index + 1, count);
}

}  // namespace

GgufPart mapped_gguf_part(const fs::path& path, const std::shared_ptr<const MappedFile>& file) {
  return {path.string(), file->bytes().size(),
          [file](uint64_t offset, uint64_t count) { return std::string(file->bytes().substr(offset, count)); }};
}

GgufContents read_gguf(const std::vector<GgufPart>& parts) {
  GgufContents all;
  for (size_t index = 0; index < parts.size(); ++index) {
    GgufContents contents = read_one_part(parts[index]);
    check_place_in_split(parts[index], contents.keys, index, parts.size());
    if (index == 0) all.keys = std::move(contents.keys);
    all.digest = sha256(all.digest + contents.digest);
    for (auto& [name, tensor] : contents.tensors) tensor.part = index;
    all.tensors.merge(contents.tensors);
    if (contents.tensors.empty()) continue;
    throw InputError("{}: tensor {} is in an earlier part too. Check that all parts come from one model.",
                     parts[index].name, contents.tensors.begin()->first);
  }
  return all;
}

GgufType gguf_type(uint32_t number) {
  if (number == kGgufFloat32) return {"F32", 1, 4};
  if (number == kGgufFloat16) return {"F16", 1, 2};
  if (number == kGgufBFloat16) return {"BF16", 1, 2};
  for (const kernels::BlockFormat& format : kernels::kBlockFormats) {
    if (std::cmp_equal(format.ggml_type, number)) return {format.name, format.weights, format.bytes};
  }
  static const std::map<uint32_t, const char*> others = {
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"},  {21, "IQ3_S"},
      {22, "IQ2_S"}, {24, "I8"},    {25, "I16"},     {26, "I32"},    {27, "I64"},     {28, "F64"},    {29, "IQ1_M"},
      {34, "TQ1_0"}, {35, "TQ2_0"}, {40, "NVFP4"},   {41, "Q1_0"},   {42, "Q2_0"},    {43, "F8_E4M3"}};
  return {others.contains(number) ? others.at(number) : fmt::format("number {}", number)};
}

}  // namespace finetune
