#include "arch/packing.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/strings.h"

namespace finetune {
namespace {

using kernels::PackedFormat;
using kernels::Packing;
using kernels::ScaleType;
using Method = StoredPacking::Method;

[[noreturn]] void refuse_variant(const Fields& settings, const std::string& key, const std::string& supported) {
  throw InputError(
      "{}: `{}` is {}, and weights quantised that way cannot be trained here. Supported: {}. Name such a checkpoint as "
      "base_model, or the original 16-bit model with `quantization: {{bits: 4}}`.",
      settings.source(), key, dump_json(settings.get<Json>(key, Json())), supported);
}

// The key's value in lower case, which must be among `supported`. The first of those is the default.
std::string one_of(const Fields& settings, const std::string& key, const std::vector<std::string>& supported) {
  std::string value = ascii_lower(settings.get<std::string>(key, supported.front()));
  if (std::ranges::count(supported, value) == 0) refuse_variant(settings, key, join(supported));
  return value;
}

int bits_among(const Fields& settings, const std::string& key, const std::vector<int64_t>& supported) {
  const int64_t bits = settings.count(key);
  if (std::ranges::count(supported, bits) == 0)
    refuse_variant(settings, key, fmt::format("{}", fmt::join(supported, ", ")));
  return static_cast<int>(bits);
}

// 0 for a whole row.
int group_size_of(const Fields& settings) {
  if (settings.get<double>("group_size", -1) == -1) return 0;
  const int64_t size = settings.count("group_size");
  if (size % kernels::kPackedRun != 0) refuse_variant(settings, "group_size", "-1, and multiples of 16");
  return static_cast<int>(size);
}

void read_block_size(const Fields& settings, const std::string& key, PackedFormat& format) {
  if (!settings.has(key)) return;
  const auto sizes = settings.get<std::vector<int>>(key);
  if (sizes.size() != 2 || std::ranges::min(sizes) < 1 || sizes[1] % kernels::kPackedRun != 0)
    refuse_variant(settings, key, "two sizes, the second a multiple of 16");
  format.group_rows = sizes[0];
  format.group_columns = sizes[1];
}

// The first version of the format stores each zero less 1.
StoredPacking read_gptq(const Fields& settings) {
  if (settings.get<bool>("is_marlin_format", false)) refuse_variant(settings, "is_marlin_format", "false");
  bool second_version = false;
  for (const char* key : {"checkpoint_format", "format"})
    second_version = one_of(settings, key, {"gptq", "gptq_v2"}) == "gptq_v2" || second_version;
  const int bits = bits_among(settings, "bits", {2, 3, 4, 8});
  const bool scattered = settings.get<bool>("desc_act", false);
  return {Method::Gptq,
          fmt::format("{}-bit GPTQ", bits),
          {{Packing::Integers, scattered, bits, scattered ? ScaleType::Float32 : ScaleType::Float16, 1,
            group_size_of(settings), true, second_version ? 0 : 1}}};
}

StoredPacking read_awq(const Fields& settings) {
  for (const char* key : {"version", "format"}) one_of(settings, key, {"gemm"});
  if (settings.get<std::string>("backend", "") == "llm-awq") refuse_variant(settings, "backend", "autoawq");
  if (!settings.get<bool>("zero_point", true)) refuse_variant(settings, "zero_point", "true");
  const int bits = bits_among(settings, "bits", {4});
  return {Method::Awq,
          "4-bit AWQ",
          {{Packing::Integers, false, bits, ScaleType::Float16, 1, group_size_of(settings), true}}};
}

StoredPacking read_fp8(const Fields& settings) {
  one_of(settings, "fmt", {"e4m3"});
  PackedFormat format{Packing::E4M3, false, 8, ScaleType::Float32, 1};
  read_block_size(settings, "weight_block_size", format);
  return {Method::Fp8, "FP8", {format}, /*rounds_activations=*/true};
}

PackedFormat read_compressed_scheme(const Fields& weights) {
  const bool integers = one_of(weights, "type", {"int", "float"}) == "int";
  const int bits =
      bits_among(weights, "num_bits", integers ? std::vector<int64_t>{2, 4, 8} : std::vector<int64_t>{4, 8});
  one_of(weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"});
  PackedFormat format{Packing::Integers, false, bits, ScaleType::BFloat16, 1, group_size_of(weights)};
  read_block_size(weights, "block_structure", format);
  format.has_zeros = !weights.get<bool>("symmetric", true);
  const auto order = weights.get<Json>("actorder", Json());
  format.indexed = integers && (order == true || order == "group" || order == "dynamic");
  if (format.indexed) format.scale_type = ScaleType::Float32;
  if (integers) return format;
  if (format.has_zeros) refuse_variant(weights, "symmetric", "true, for floats");
  format.packing = bits == 8 ? Packing::E4M3 : Packing::E2M1;
  if (bits == 4) format.scale_type = format.group_columns == 16 ? ScaleType::E4M3 : ScaleType::E8M0;
  return format;
}

std::string name_of_scheme(const PackedFormat& format) {
  if (format.packing == Packing::Integers) return fmt::format("int{}", format.bits);
  if (format.packing == Packing::E4M3) return "FP8";
  return format.scale_type == ScaleType::E4M3 ? "NVFP4" : "MXFP4";
}

StoredPacking read_compressed_tensors(const Fields& settings) {
  const std::vector<std::string> formats = {"pack-quantized",  "int-quantized",        "float-quantized",
                                            "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                                            "mxfp8-quantized", "mixed-precision"};
  one_of(settings, "format", formats);
  one_of(settings.object("sparsity_config"), "format", {"dense"});
  if (!settings.get<Json>("transform_config", Json()).empty()) refuse_variant(settings, "transform_config", "none");
  StoredPacking packing{.method = Method::CompressedTensors, .rounds_activations = settings.has("kv_cache_scheme")};
  std::vector<std::string> names;
  const Fields groups = settings.object("config_groups");
  for (const auto& [key, value] : groups.json().items()) {
    const Fields group = groups.object(key);
    one_of(group, "format", formats);
    packing.rounds_activations = packing.rounds_activations || group.has("input_activations");
    if (!group.has("weights")) continue;
    const std::string name =
        name_of_scheme(packing.schemes.emplace_back(read_compressed_scheme(group.object("weights"))));
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  if (names.empty()) refuse_variant(settings, "config_groups", "groups that quantise weights");
  packing.name = "compressed-tensors " + join(names, " and ");
  return packing;
}

// As written for a GGUF file.
StoredPacking read_gguf_packing(const Fields& settings) {
  StoredPacking packing{Method::Gguf, "GGUF " + settings.get<std::string>("file_type")};
  const auto reordered = settings.get<std::vector<std::string>>("reordered", std::vector<std::string>());
  for (const auto& [module, type] : settings.get<std::map<std::string, std::string>>("modules")) {
    const auto* block = std::ranges::find(kernels::kBlockFormats, type, &kernels::BlockFormat::name);
    if (block == kernels::kBlockFormats.end()) settings.fail("modules", "names the unknown type " + type);
    packing.modules[module] = {block->packing, std::ranges::count(reordered, module) > 0};
  }
  return packing;
}

}  // namespace

StoredPacking read_packing(const Fields& settings) {
  const std::string method =
      one_of(settings, "quant_method",
             {"bitsandbytes", "gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "gguf"});
  if (method == "gptq") return read_gptq(settings);
  if (method == "awq") return read_awq(settings);
  if (method == "compressed-tensors") return read_compressed_tensors(settings);
  if (method == "mxfp4") return {Method::Mxfp4, "MXFP4", {{Packing::E2M1, false, 4, ScaleType::E8M0, 1, 32}}};
  return method == "gguf" ? read_gguf_packing(settings) : read_fp8(settings);
}

}  // namespace finetune
