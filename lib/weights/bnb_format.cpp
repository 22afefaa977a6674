#include "weights/bnb_format.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "base/json.h"
#include "config/names.h"

namespace finetune::bnb {
namespace {

constexpr const char* kState = ".weight.quant_state.bitsandbytes__";

const char* type_of(const ops::FourBit& weight) { return weight.codebook == &ops::nf4_codebook() ? "nf4" : "fp4"; }

Tensor code_values(const ops::FourBit& weight) { return at::tensor(at::ArrayRef(weight.codebook->values)); }

// Finds one module's tensors, and checks them against what they are to fill.
class PartReader {
 public:
  PartReader(const WeightFiles& files, std::string module) : files_(files), module_(std::move(module)) {}

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(
        "{}: the quantised weight of {} {}. Name the original 16-bit model as base_model, with a "
        "`quantization` section.",
        files_.folder().string(), module_, problem);
  }

  Tensor find(const std::string& suffix) const {
    if (!files_.has(module_ + suffix)) refuse(fmt::format("lacks {}, which config.json calls for", suffix));
    return files_.tensor(module_ + suffix);
  }

  std::pair<Tensor, Tensor> part(const std::string& suffix, const Tensor& stored, const Tensor& target) const {
    if (stored.dtype() != target.dtype() || stored.numel() != target.numel()) {
      refuse(fmt::format("has a {} of another type or size than config.json calls for", suffix));
    }
    return {stored, target};
  }
  std::pair<Tensor, Tensor> part(const std::string& suffix, const Tensor& target) const {
    return part(suffix, find(suffix), target);
  }

  std::vector<std::pair<Tensor, Tensor>> parts(const ops::EightBit& weight) const {
    const std::string format = module_ + ".weight_format";
    if (files_.has(format) && files_.tensor(format).any().item<bool>()) refuse("is in an old, tiled layout");
    if (find(".weight").sizes() != weight.codes.sizes()) refuse("has another shape than config.json calls for");
    return {part(".weight", weight.codes), part(".SCB", weight.scales)};
  }

  std::vector<std::pair<Tensor, Tensor>> parts(const ops::FourBit& weight, at::IntArrayRef shape) const {
    const std::string suffix = std::string(kState) + type_of(weight);
    const std::string source = fmt::format("{}: {}{}", files_.folder().string(), module_, suffix);
    const Fields state(parse_json(bytes_of(find(suffix)), source), source);
    if (state.count("blocksize") != kernels::kBlockSize ||
        state.count("nested_blocksize", kernels::kScaleGroup) != kernels::kScaleGroup) {
      refuse("has blocks of another size than 64, or groups of another than 256");
    }
    if (state.get<std::vector<int64_t>>("shape") != shape.vec()) refuse("has another shape than config.json calls for");
    const auto [stored_values, values] = part(".weight.quant_map", code_values(weight));
    if (!stored_values.flatten().allclose(values, 0, 1e-4)) refuse("has code values of its own");

    // The codes may be stored as any type.
    std::vector all = {part(".weight", find(".weight").flatten().view(at::kByte), weight.codes),
                       part(".weight.absmax", weight.absmax)};
    if (!weight.double_quant()) return all;
    all.push_back(part(".weight.nested_absmax", weight.group_absmax));
    all.push_back(part(".weight.nested_quant_map", weight.levels));
    all.emplace_back(at::tensor(state.get<float>("nested_offset")), weight.offset);
    return all;
  }

 private:
  const WeightFiles& files_;
  std::string module_;
};

}  // namespace

bool is_quantised(const WeightFiles& files, const std::string& module) {
  return files.has(module + ".weight.absmax") || files.has(module + ".SCB");
}

std::vector<int64_t> shape_of(const WeightFiles& files, const std::string& module) {
  const PartReader reader(files, module);
  std::vector<int64_t> shape = reader.find(".weight").sizes().vec();
  for (const char* type : {"nf4", "fp4"}) {
    const std::string name = module + kState + type;
    if (files.has(name))
      shape = Fields(parse_json(bytes_of(files.tensor(name)), name), name).get<std::vector<int64_t>>("shape");
  }
  const int64_t most = 2 * static_cast<int64_t>(reader.find(".weight").nbytes());
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1 || shape[0] > most / shape[1])
    reader.refuse("has no valid shape");
  return shape;
}

bool is_side_tensor(const std::string& name) {
  return name.find(".weight.") != std::string::npos || name.ends_with(".SCB") || name.ends_with(".weight_format");
}

std::vector<std::pair<Tensor, Tensor>> stored_parts(const WeightFiles& files, const std::string& module,
                                                    const FrozenMatrix& matrix) {
  const PartReader reader(files, module);
  if (const auto* four = std::get_if<ops::FourBit>(&matrix.form())) return reader.parts(*four, matrix.shape());
  if (const auto* eight = std::get_if<ops::EightBit>(&matrix.form())) return reader.parts(*eight);
  reader.refuse("has no quantization_config in config.json");
}

NamedTensors tensors_of(const std::string& module, const FrozenMatrix& matrix, const std::string& dtype) {
  if (const auto* eight = std::get_if<ops::EightBit>(&matrix.form())) {
    return {{module + ".weight", eight->codes}, {module + ".SCB", eight->scales}};
  }
  const auto& weight = std::get<ops::FourBit>(matrix.form());
  Json state = {{"quant_type", type_of(weight)},
                {"blocksize", kernels::kBlockSize},
                {"dtype", dtype},
                {"shape", matrix.shape().vec()}};
  NamedTensors tensors = {{module + ".weight", weight.codes.unsqueeze(1)},
                          {module + ".weight.absmax", weight.absmax},
                          {module + ".weight.quant_map", code_values(weight)}};
  if (weight.double_quant()) {
    state.update({{"nested_blocksize", kernels::kScaleGroup},
                  {"nested_dtype", "float32"},
                  {"nested_offset", weight.offset.item<double>()}});
    tensors[module + ".weight.nested_absmax"] = weight.group_absmax;
    tensors[module + ".weight.nested_quant_map"] = weight.levels;
  }
  std::string text = state.dump();
  text.resize(ops::round_up(std::ssize(text), 8), ' ');  // keeps the tensors after it aligned
  tensors[module + kState + type_of(weight)] = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
  return tensors;
}

OrderedJson config_of(const QuantizationConfig& quantization, const std::string& dtype,
                      const std::vector<std::string>& plain_modules) {
  return {{"quant_method", "bitsandbytes"},
          {"load_in_4bit", quantization.bits == 4},
          {"load_in_8bit", quantization.bits == 8},
          {"bnb_4bit_quant_type", name_of(quantization.quant_type)},
          {"bnb_4bit_use_double_quant", quantization.double_quant},
          {"bnb_4bit_compute_dtype", dtype},
          {"bnb_4bit_quant_storage", "uint8"},
          {"llm_int8_skip_modules", plain_modules}};
}

}  // namespace finetune::bnb
