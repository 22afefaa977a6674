#include "weights/packed_files.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include <set>

namespace finetune {
namespace {

using kernels::PackedFormat;
using kernels::Packing;
using kernels::ScaleType;

// One module's tensors, by the suffixes of their names.
struct PackedSource {
  const WeightFiles& files;
  const StoredPacking& packing;
  std::string module;

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError("{}: the {} weight of {} {}. Fetch the model again, or name another checkpoint as base_model.",
                     files.folder().string(), packing.name, module, problem);
  }

  bool has(const char* suffix) const { return files.has(module + suffix); }

  Tensor any(const char* suffix) const {
    if (!has(suffix)) refuse(fmt::format("lacks its {}", suffix));
    return files.tensor(module + suffix);
  }

  // As has(), for a tensor without which the weight would be read wrongly if every scheme has that feature.
  bool has_if_stated(const char* suffix, bool PackedFormat::*feature) const {
    return std::ranges::all_of(packing.schemes, feature) ? any(suffix).defined() : has(suffix);
  }

  // A size of -1 stands for any above 0.
  Tensor find(const char* suffix, at::ScalarType type, at::IntArrayRef shape) const {
    Tensor tensor = any(suffix);
    const auto suits = [](int64_t size, int64_t wanted) { return wanted < 0 ? size > 0 : size == wanted; };
    if (tensor.scalar_type() != type || !std::ranges::equal(tensor.sizes(), shape, suits))
      refuse(fmt::format("has an unexpected {}, of {} [{}]", suffix, c10::toString(tensor.scalar_type()),
                         fmt::join(tensor.sizes(), ", ")));
    return tensor;
  }

  // As a matrix.
  Tensor scales(const char* suffix) const {
    Tensor tensor = any(suffix);
    if (tensor.scalar_type() == at::kFloat8_e8m0fnu) tensor = tensor.view(at::kByte);
    if (tensor.dim() > 2 || tensor.numel() == 0) refuse(fmt::format("has a {} that is no matrix", suffix));
    return tensor.dim() == 2 ? tensor : tensor.view({-1, 1});
  }

  // Of integers, where `words` int32s hold `count` codes.
  int bits(int64_t words, int64_t count) const {
    for (const int each : {2, 3, 4, 8}) {
      if (32 * words == each * count) return each;
    }
    refuse("has codes of another size than 2, 3, 4 or 8 bits");
  }

  // A copy in another layout, after which the files' pages are not needed.
  Tensor copied(const Tensor& mapped, const Tensor& view) const {
    Tensor copy = view.clone(at::MemoryFormat::Contiguous);
    files.release(mapped);
    return copy;
  }
};

// The last group may be partial, so the scales' shape alone can mislead. config.json's sizes come first.
void find_groups(const PackedSource& source, const Tensor& scales, StoredPacked& stored) {
  PackedFormat& format = stored.format;
  const auto* type = std::ranges::find(ops::kScaleTypes, scales.scalar_type());
  if (type == ops::kScaleTypes.end()) source.refuse("has scales of an unknown type");
  format.scale_type = static_cast<ScaleType>(type - ops::kScaleTypes.begin());
  const auto size_along = [&](int64_t count, int64_t groups, int PackedFormat::*stated) {
    for (const PackedFormat& scheme : source.packing.schemes) {
      if (scheme.*stated > 0 && groups > 1 && ops::ceil_div(count, scheme.*stated) == groups) return scheme.*stated;
    }
    if (count % groups != 0) source.refuse("has another number of scales than config.json calls for");
    return static_cast<int>(count / groups);
  };
  format.group_rows = size_along(stored.rows, scales.size(0), &PackedFormat::group_rows);
  format.group_columns = size_along(stored.columns, scales.size(1), &PackedFormat::group_columns);
  if (stored.columns % kernels::kPackedRun != 0 || format.group_columns % kernels::kPackedRun != 0)
    source.refuse("has rows or groups that are no multiples of 16");
}

// Each column's group, if the groups are scattered. compressed-tensors writes -1 where they are not. An expert that saw
// no calibration data may have its groups in order, and must still have the format of the others.
Tensor scattered_groups(const PackedSource& source, const char* suffix, StoredPacked& stored) {
  if (!source.has_if_stated(suffix, &PackedFormat::indexed)) return {};
  Tensor index = source.find(suffix, at::kInt, {stored.columns});
  const Tensor in_order = at::arange(stored.columns, at::kInt).div(stored.format.group_columns, "floor");
  const bool announced = std::ranges::any_of(source.packing.schemes, &PackedFormat::indexed);
  if ((index.equal(in_order) && !announced) || index.eq(-1).all().item<bool>()) return {};
  if (index.min().item<int>() < 0 || index.max().item<int>() > in_order[-1].item<int>())
    source.refuse(fmt::format("has a {} that names a group with no scale", suffix));
  stored.format.indexed = true;
  stored.format.scale_type = ScaleType::Float32;
  return index;
}

Tensor held_scales(const Tensor& scales, const PackedFormat& format) {
  return format.indexed ? scales.contiguous().to(at::kFloat) : scales.contiguous();
}

// [out, groups], from words that each group has packed along the outputs.
Tensor unpacked_zeros(const Tensor& words, int bits, int64_t out) {
  return ops::split_stream(words.contiguous().view(at::kByte), bits, out).to(at::kByte).t().contiguous();
}

// GPTQ's tensors are ours transposed: a word has neighbouring inputs of one output.
StoredPacked find_gptq(const PackedSource& source) {
  const Tensor scales = source.scales(".scales").t();
  const int64_t out = scales.size(0);
  const Tensor words = source.find(".qweight", at::kInt, {-1, out});
  const Tensor zeros = source.find(".qzeros", at::kInt, {scales.size(1), -1});
  const int bits = source.bits(zeros.size(1), out);
  StoredPacked stored{source.packing.schemes.front(), out, 32 * words.size(0) / bits};
  stored.format.bits = source.bits(words.size(0), stored.columns);
  stored.format.indexed = false;
  find_groups(source, scales, stored);
  const Tensor index = scattered_groups(source, ".g_idx", stored);
  stored.read = [=, format = stored.format, in = stored.columns] {
    return ops::Packed{format,
                       in,
                       source.copied(words, words.t()).view(at::kByte),
                       held_scales(scales, format),
                       unpacked_zeros(zeros, bits, out),
                       index};
  };
  return stored;
}

// In AWQ, a word has 8 outputs of one input, and output j lies in this nibble.
constexpr std::array<int64_t, 8> kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

// `words` is [out / 8, in]. A loop, since ATen would take many passes.
Tensor awq_codes(const Tensor& words) {
  const int64_t in = words.size(1);
  Tensor codes = at::empty({8 * words.size(0), in / 2}, at::kByte);
  const auto* from = words.const_data_ptr<int32_t>();
  auto* to = codes.data_ptr<uint8_t>();
  at::parallel_for(0, codes.size(0), 64, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int32_t* own = from + (row / 8 * in);
      const int64_t shift = 4 * kAwqNibbles[row % 8];
      for (int64_t i = 0; i < in / 2; ++i)
        to[(row * in / 2) + i] = ((own[2 * i] >> shift) & 15) + (((own[(2 * i) + 1] >> shift) & 15) * 16);
    }
  });
  return codes;
}

StoredPacked find_awq(const PackedSource& source) {
  const Tensor words = source.find(".qweight", at::kInt, {-1, -1});
  const int64_t out = 8 * words.size(1);
  const Tensor scales = source.find(".scales", source.any(".scales").scalar_type(), {-1, out}).t();
  const Tensor zeros = source.find(".qzeros", at::kInt, {scales.size(1), out / 8});
  StoredPacked stored{source.packing.schemes.front(), out, words.size(0)};
  find_groups(source, scales, stored);
  stored.read = [=, format = stored.format, in = stored.columns] {
    const Tensor by_nibble = unpacked_zeros(zeros, 4, out).view({out / 8, 8, -1});
    return ops::Packed{format, in, awq_codes(source.copied(words, words.t())), scales.contiguous(),
                       by_nibble.index_select(1, at::tensor(at::IntArrayRef(kAwqNibbles))).view({out, -1})};
  };
  return stored;
}

// compressed-tensors' integers are signed, and so are its zeros. Packed, both have half of their range added.
std::function<Tensor()> compressed_zeros(const PackedSource& source, const Tensor& scales, PackedFormat& format) {
  constexpr const char* kSuffix = ".weight_zero_point";
  const int middle = 1 << (format.bits - 1);
  format.has_zeros = format.packing == Packing::Integers && source.has_if_stated(kSuffix, &PackedFormat::has_zeros);
  format.zero = format.packing == Packing::Integers && !format.has_zeros ? middle : 0;
  if (!format.has_zeros) return [] { return Tensor(); };
  if (const Tensor plain = source.scales(kSuffix); plain.scalar_type() == at::kChar && plain.sizes() == scales.sizes())
    return [=] { return (plain.to(at::kInt) + middle).to(at::kByte); };
  const Tensor words =
      source.find(kSuffix, at::kInt, {ops::ceil_div(scales.size(0) * format.bits, 32), scales.size(1)});
  return [=, bits = format.bits] {
    return unpacked_zeros(words.t().clone(at::MemoryFormat::Contiguous), bits, scales.size(0));
  };
}

// compressed-tensors and the FP8 checkpoints have our layout. The codes' type tells their packing.
StoredPacked find_by_rows(const PackedSource& source) {
  const char* suffix = source.has(".weight_packed") ? ".weight_packed" : ".weight";
  const at::ScalarType type = source.any(suffix).scalar_type();
  const Tensor codes = source.find(suffix, type, {-1, -1});
  StoredPacked stored{{.packing = Packing::Integers, .bits = 8}, codes.size(0), codes.size(1)};
  if (type == at::kInt) {
    const Tensor shape = source.any(".weight_shape").flatten();
    stored.columns = shape.numel() == 2 ? shape[1].clamp(1, INT32_MAX).item<int64_t>() : 1;
    stored.format.bits = source.bits(codes.size(1), stored.columns);
  } else if (type == at::kByte && source.has(".weight_packed")) {
    stored = {{.packing = Packing::E2M1, .bits = 4}, codes.size(0), 2 * codes.size(1)};
  } else if (type == at::kFloat8_e4m3fn) {
    stored.format.packing = Packing::E4M3;
  } else if (type != at::kChar) {
    source.refuse(fmt::format("has codes of the unknown type {}", c10::toString(type)));
  }

  const Tensor scales = source.scales(source.has(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale");
  find_groups(source, scales, stored);
  const Tensor index =
      stored.format.packing == Packing::Integers ? scattered_groups(source, ".weight_g_idx", stored) : Tensor();
  const auto zeros = compressed_zeros(source, scales, stored.format);
  Tensor divisor;
  if (stored.format.scale_type == ScaleType::E4M3)
    divisor = source.scales(".weight_global_scale").to(at::kFloat)[0].narrow(0, 0, 1);
  stored.read = [=, format = stored.format, in = stored.columns] {
    const Tensor bytes = codes.view(at::kByte);
    return ops::Packed{format,
                       in,
                       type == at::kChar ? source.copied(codes, bytes).bitwise_xor_(0x80) : bytes,
                       held_scales(scales, format),
                       zeros(),
                       index,
                       divisor};
  };
  return stored;
}

// gpt-oss stacks its experts' codes as [E, out, in / 32, 16], and their scales as [E, out, in / 32].
StoredPacked find_in_stack(const PackedSource& source, Projection projection, const ModulePlace& place) {
  if (place.in % 32 != 0) source.refuse("has rows that are no multiples of 32");
  const int64_t experts = projection.stack.experts;
  const Tensor codes = source.find("_blocks", at::kByte, {experts, projection.out, place.in / 32, 16}).flatten(2);
  const Tensor scales = source.find("_scales", at::kByte, {experts, projection.out, place.in / 32});
  projection.stack.transposed = false;
  const PackedFormat format = source.packing.schemes.front();
  return {format, place.out, place.in, [=] {
            const auto own = [&](const Tensor& stack) {
              return source.copied(stack[place.expert], view_in_stack(stack, projection, place));
            };
            return ops::Packed{format, place.in, own(codes), own(scales)};
          }};
}

std::optional<StoredPacked> find_in_gguf(const PackedSource& source, const std::string& listed_as) {
  const std::optional<StoredBlocks> blocks = source.files.blocks(source.module);
  if (!blocks) return std::nullopt;
  const PackedFormat format = source.packing.modules.at(listed_as);
  const kernels::BlockFormat& block = ops::block_format(format.packing);
  const int64_t in = blocks->rows.size(1) / block.bytes * block.weights;
  const Tensor index = format.indexed ? blocks->columns.to(at::kInt) : Tensor();
  if (format.indexed) {
    const Tensor starts =
        (index - at::arange(in, at::kInt).remainder(kernels::kPackedRun)).view({-1, kernels::kPackedRun});
    if (!starts.amin(1).equal(starts.amax(1)) || starts.remainder(kernels::kPackedRun).any().item<bool>())
      source.refuse("has heads that are no multiples of 16");
  }
  return StoredPacked{
      format, blocks->rows.size(0), in,
      [=] { return ops::Packed{.format = format, .columns = in, .codes = blocks->rows.contiguous(), .index = index}; }};
}

std::optional<StoredPacked> find_in_safetensors(const PackedSource& source) {
  using Method = StoredPacking::Method;
  if (source.packing.method == Method::Gptq && source.has(".qweight")) return find_gptq(source);
  if (source.packing.method == Method::Awq && source.has(".qweight")) return find_awq(source);
  if (source.has(".weight_packed") || (source.has(".weight") && source.any(".weight").element_size() == 1))
    return find_by_rows(source);
  if (source.has(".weight_scale") || source.has(".weight_scale_inv")) source.refuse("has scales, but no codes");
  return std::nullopt;
}

}  // namespace

std::optional<StoredPacked> find_packed(const WeightFiles& files, const Architecture& model,
                                        const std::string& module) {
  if (!model.stored_packing) return std::nullopt;
  const PackedSource source{files, *model.stored_packing, module};
  return source.packing.method == StoredPacking::Method::Gguf ? find_in_gguf(source, module)
                                                              : find_in_safetensors(source);
}

std::optional<StoredPacked> find_packed(const WeightFiles& files, const Architecture& model, const ModulePlace& place) {
  if (!model.stored_packing) return std::nullopt;
  const StoredPacking& packing = *model.stored_packing;
  if (files.stacks(model, place)) {
    const PackedSource stack{files, packing, files.name_of(model, place)};
    if (packing.method == StoredPacking::Method::Mxfp4 && stack.has("_blocks"))
      return find_in_stack(stack, model.projection_of(place), place);
    if (stack.any("").element_size() == 1) stack.refuse("stacks all the experts, which only MXFP4 may do");
    return std::nullopt;
  }
  const PackedSource source{files, packing, model.weight_path(place)};
  auto stored = packing.method == StoredPacking::Method::Gguf ? find_in_gguf(source, model.path_of_all_experts(place))
                                                              : find_in_safetensors(source);
  if (stored && (stored->rows != place.out || stored->columns != place.in))
    source.refuse(fmt::format("is {} x {}, and config.json calls for {} x {}", stored->rows, stored->columns, place.out,
                              place.in));
  return stored;
}

void list_packed_modules(const WeightFiles* files, Architecture& model) {
  StoredPacking& packing = model.stored_packing.value();
  const bool is_listed = packing.method == StoredPacking::Method::Gguf;
  const auto format_of = [&](const ModulePlace& place) -> std::optional<PackedFormat> {
    if (is_listed) return model.packing_of(place);
    if (files != nullptr) {
      const std::optional<StoredPacked> stored = find_packed(*files, model, place);
      return stored ? std::optional(stored->format) : std::nullopt;
    }
    const bool plain = packing.method == StoredPacking::Method::Mxfp4 && place.expert < 0;
    return plain || place.in % kernels::kPackedRun != 0 ? std::nullopt : std::optional(packing.schemes.front());
  };
  bool first_is_packed = false;  // of the projection's modules
  for (const ModulePlace& place : model.places()) {
    if (!place.is_quantisable()) continue;
    const std::optional<PackedFormat> format = format_of(place);
    if (place.index == 0) first_is_packed = format.has_value();
    if (place.expert <= 0 && format) packing.modules[model.path_of_all_experts(place)] = *format;
    if (place.expert < 0 || (format == model.packing_of(place) && format.has_value() == first_is_packed)) continue;
    throw InputError(
        "{}: a layer's experts must be quantised alike, and {} differs. Name another checkpoint as base_model.",
        files != nullptr ? files->folder().string() : packing.name, model.weight_path(place));
  }
}

std::optional<std::string> unpacked_name(const WeightFiles& files, const std::string& name) {
  const size_t dot = name.rfind('.');
  const std::string module = name.substr(0, dot);
  const std::string last = name.substr(dot + 1);
  if (last == "qweight" || last == "weight_packed") return module + ".weight";
  if (std::string stack = name.substr(0, name.rfind('_')); files.has(stack + "_blocks")) {
    if (name == stack + "_blocks") return stack;
    if (name == stack + "_scales") return std::nullopt;
  }
  static const std::set<std::string> of_gptq = {"qzeros", "scales", "g_idx"};
  static const std::set<std::string> of_others = {"weight_scale",
                                                  "weight_scale_inv",
                                                  "weight_global_scale",
                                                  "weight_zero_point",
                                                  "weight_shape",
                                                  "weight_g_idx",
                                                  "input_scale",
                                                  "input_global_scale",
                                                  "input_zero_point",
                                                  "input_scale_ub",
                                                  "output_scale",
                                                  "activation_scale",
                                                  "kv_scale",
                                                  "q_scale",
                                                  "k_scale",
                                                  "v_scale"};
  const bool is_side = of_others.contains(last) || (of_gptq.contains(last) && files.has(module + ".qweight"));
  return is_side ? std::nullopt : std::optional(name);
}

}  // namespace finetune
