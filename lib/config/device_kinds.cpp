#include <algorithm>

#include "base/error.h"
#include "config/kinds.h"

namespace finetune::kinds {
namespace {

using LayerRange = std::array<int64_t, 2>;
using Sizes = std::vector<std::optional<int64_t>>;

constexpr int64_t kLastDevice = 4095;

void refuse_host_devices(const Node& node) {
  for (const std::string& word : {node.name, node.text}) {
    if (ascii_lower(word) != "cpu" && ascii_lower(word) != "disk") continue;
    throw ConfigError(
        "layers cannot be placed on `{}`: every layer trains on its rank's device. Remove it; to save "
        "memory, use quantization, more GPUs or trainer.memory_limit.",
        word);
  }
  for (const Node& child : node.children) refuse_host_devices(child);
}

std::optional<int64_t> read_index(std::string_view text, int64_t highest = kLargestCount) {
  return integer(0, highest).read({.type = Node::Type::Scalar, .text = std::string(text)});
}

// The entries of a list, or of a map from 0 or cuda:0, by device. A device that is left out has a null entry.
std::optional<std::vector<Node>> by_device(const Node& node) {
  if (node.children.empty()) return std::nullopt;
  std::vector<Node> entries;
  for (const Node& child : node.children) {
    constexpr std::string_view kPrefix = "cuda:";
    const auto device =
        read_index(child.name.substr(child.name.starts_with(kPrefix) ? kPrefix.size() : 0), kLastDevice);
    if (!device) return std::nullopt;
    entries.resize(std::max<size_t>(entries.size(), *device + 1));
    if (!entries[*device].is_null()) throw ConfigError("device {} is named twice. Keep only one.", *device);
    entries[*device] = child;
  }
  return entries;
}

// 0-15, [0, 15], or a single layer.
std::optional<LayerRange> read_range(const Node& node) {
  std::vector<std::string> ends = node.is_scalar() ? split(node.text, '-') : std::vector<std::string>();
  for (const Node& child : node.children) ends.push_back(child.text);
  if (node.is_map() || ends.empty() || ends.size() > 2) return std::nullopt;
  const auto first = read_index(ends.front());
  const auto last = read_index(ends.back());
  if (!first || !last || *last < *first) return std::nullopt;
  return LayerRange{*first, *last};
}

std::optional<std::vector<LayerRange>> read_device_map(const Node& node) {
  refuse_host_devices(node);
  std::vector<LayerRange> ranges;
  if (node.is_null() || is_word(node, "balanced") || is_word(node, "auto")) return ranges;
  const auto entries = by_device(node);
  if (!entries) return std::nullopt;
  for (const Node& entry : *entries) {
    const auto range = read_range(entry);
    if (!range) return std::nullopt;
    const int64_t next = ranges.empty() ? 0 : ranges.back()[1] + 1;
    if ((*range)[0] != next) {
      throw ConfigError("device {} must start at layer {}: ranges include both ends and follow each other from 0.",
                        ranges.size(), next);
    }
    ranges.push_back(*range);
  }
  return ranges;
}

std::optional<Sizes> read_device_memory(const Node& node) {
  refuse_host_devices(node);
  Sizes sizes;
  if (node.is_null()) return sizes;
  const auto entries = by_device(node);
  if (!entries) return std::nullopt;
  for (const Node& entry : *entries) {
    const auto size = optional(byte_size()).read(entry);
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

OrderedJson write_device_memory(const Sizes& sizes) {
  OrderedJson list;
  for (const auto& size : sizes) list.push_back(optional(byte_size()).write(size));
  return list;
}

}  // namespace

Kind<std::vector<LayerRange>> device_map() {
  return {"`balanced`, or each device's layers, such as `{0: 0-15, 1: 16-31}`", read_device_map,
          [](const std::vector<LayerRange>& map) { return map.empty() ? OrderedJson("balanced") : OrderedJson(map); }};
}

Kind<Sizes> device_memory() {
  return {"a size for each device, such as `{0: 10GiB, 1: 22GiB}`, or `null`", read_device_memory, write_device_memory};
}

}  // namespace finetune::kinds
