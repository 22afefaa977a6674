#include "weights/formats.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include <set>

#include "config/config.h"
#include "ops/matmul.h"
#include "ops/quantised.h"
#include "ops/tensors.h"
#include "weights/packed_files.h"

namespace finetune {
namespace {

constexpr const char* kQuantState = ".weight.quant_state.bitsandbytes__";  // and then "nf4" or "fp4"

// Finds one module's tensors, and checks them against what they are to fill.
struct StoredModule {
  const WeightFiles& files;
  const std::string& module;

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(
        "{}: the quantised weight of {} {}. Name the original 16-bit model as base_model, with a "
        "`quantization` section.",
        files.folder().string(), module, problem);
  }

  Tensor find(const std::string& suffix) const {
    if (!files.has(module + suffix)) refuse(fmt::format("lacks {}, which config.json calls for", suffix));
    return files.tensor(module + suffix);
  }

  // `stored` stands in for the tensor as the files have it.
  std::pair<Tensor, Tensor> part(const std::string& suffix, const Tensor& target, Tensor stored = {}) const {
    if (!stored.defined()) stored = find(suffix);
    if (stored.dtype() != target.dtype() || stored.numel() != target.numel())
      refuse(fmt::format("has a {} of another type or size than config.json calls for", suffix));
    return {stored, target};
  }

  Fields quant_state(const std::string& type) const {
    const std::string source = fmt::format("{}: {}{}{}", files.folder().string(), module, kQuantState, type);
    return {parse_json(bytes_of(find(kQuantState + type)), source), source};
  }
};

class DenseMatrix final : public FrozenMatrix {
 public:
  DenseMatrix(ops::Arena& arena, const MatrixSpec& spec)
      : FrozenMatrix(arena, spec), values_(arena.take(shape(), spec.dtype)) {}

  void quantise(const Tensor& weight) const override { ops::copy(weight, values_); }
  void dequantise(const Tensor& out, double /*factor*/) const override { ops::copy(values_, out); }
  void multiply(const Tensor& x, const Tensor& y) const override { ops::matmul(x, values_.t(), y); }
  ops::HeldWeight held() const override { return &values_; }

  Parts stored_parts(const WeightFiles& files, const std::string& module) const override {
    if (is_quantised(files, module)) StoredModule{files, module}.refuse("has no quantization_config in config.json");
    return {{files.floats(module + ".weight", shape()), values_}};
  }
  NamedTensors tensors_to_store(const std::string& module, const std::string& /*dtype*/) const override {
    return {{module + ".weight", values_}};
  }

 private:
  Tensor values_;
};

// NF4 or FP4, stored as bitsandbytes does.
class FourBitMatrix final : public FrozenMatrix {
 public:
  FourBitMatrix(ops::Arena& arena, const MatrixSpec& spec)
      : FrozenMatrix(arena, spec),
        type_(spec.quantization->quant_type),
        weight_(ops::FourBit::take(arena, spec.out * spec.in,
                                   type_ == QuantType::Nf4 ? ops::nf4_codebook() : ops::fp4_codebook(),
                                   spec.quantization->double_quant)) {}

  void quantise(const Tensor& weight) const override { ops::quantize(weight, weight_); }
  void dequantise(const Tensor& out, double factor) const override { ops::dequantise(weight_, out, factor); }
  void multiply(const Tensor& x, const Tensor& y) const override { ops::multiply(x, weight_, y); }
  ops::HeldWeight held() const override { return &weight_; }

  Parts stored_parts(const WeightFiles& files, const std::string& module) const override {
    const StoredModule stored{files, module};
    const Fields state = stored.quant_state(name_of(type_));
    if (state.count("blocksize") != kernels::kBlockSize ||
        state.count("nested_blocksize", kernels::kScaleGroup) != kernels::kScaleGroup)
      stored.refuse("has blocks of another size than 64, or groups of another than 256");
    if (state.get<std::vector<int64_t>>("shape") != shape().vec())
      stored.refuse("has another shape than config.json calls for");
    const auto [stored_values, values] = stored.part(".weight.quant_map", code_values());
    if (!stored_values.flatten().allclose(values, 0, 1e-4)) stored.refuse("has code values of its own");

    // The codes may be stored as any type.
    Parts parts = {stored.part(".weight", weight_.codes, stored.find(".weight").flatten().view(at::kByte)),
                   stored.part(".weight.absmax", weight_.absmax)};
    if (!weight_.double_quant()) return parts;
    parts.push_back(stored.part(".weight.nested_absmax", weight_.group_absmax));
    parts.push_back(stored.part(".weight.nested_quant_map", weight_.levels));
    parts.emplace_back(at::tensor(state.get<float>("nested_offset")), weight_.offset);
    return parts;
  }

  NamedTensors tensors_to_store(const std::string& module, const std::string& dtype) const override {
    Json state = {
        {"quant_type", name_of(type_)}, {"blocksize", kernels::kBlockSize}, {"dtype", dtype}, {"shape", shape().vec()}};
    NamedTensors tensors = {{module + ".weight", weight_.codes.unsqueeze(1)},
                            {module + ".weight.absmax", weight_.absmax},
                            {module + ".weight.quant_map", code_values()}};
    if (weight_.double_quant()) {
      state.update({{"nested_blocksize", kernels::kScaleGroup},
                    {"nested_dtype", "float32"},
                    {"nested_offset", weight_.offset.item<double>()}});
      tensors[module + ".weight.nested_absmax"] = weight_.group_absmax;
      tensors[module + ".weight.nested_quant_map"] = weight_.levels;
    }
    std::string text = state.dump();
    text.resize(ops::round_up(std::ssize(text), 8), ' ');  // keeps the later tensors of the file aligned
    tensors[module + kQuantState + name_of(type_)] = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
    return tensors;
  }

 private:
  Tensor code_values() const { return at::tensor(at::ArrayRef(weight_.codebook->values)); }

  QuantType type_;
  ops::FourBit weight_;
};

// int8 with a scale for each row, stored as bitsandbytes does.
class EightBitMatrix final : public FrozenMatrix {
 public:
  EightBitMatrix(ops::Arena& arena, const MatrixSpec& spec)
      : FrozenMatrix(arena, spec), weight_(ops::EightBit::take(arena, spec.out, spec.in)) {}

  void quantise(const Tensor& weight) const override { ops::quantize(weight, weight_); }
  void dequantise(const Tensor& out, double /*factor*/) const override { ops::dequantise(weight_, out); }
  ops::HeldWeight held() const override { return &weight_; }

  Parts stored_parts(const WeightFiles& files, const std::string& module) const override {
    const StoredModule stored{files, module};
    const std::string layout = module + ".weight_format";
    if (files.has(layout) && files.tensor(layout).any().item<bool>()) stored.refuse("is in an old, tiled layout");
    if (stored.find(".weight").sizes() != shape()) stored.refuse("has another shape than config.json calls for");
    return {stored.part(".weight", weight_.codes), stored.part(".SCB", weight_.scales)};
  }
  NamedTensors tensors_to_store(const std::string& module, const std::string& /*dtype*/) const override {
    return {{module + ".weight", weight_.codes}, {module + ".SCB", weight_.scales}};
  }

 private:
  ops::EightBit weight_;
};

// Any format of kernels/packed.h.
class PackedMatrix final : public FrozenMatrix {
 public:
  PackedMatrix(ops::Arena& arena, const MatrixSpec& spec)
      : FrozenMatrix(arena, spec), weight_(ops::Packed::take(arena, spec.packing.value(), spec.out, spec.in)) {}

  void dequantise(const Tensor& out, double /*factor*/) const override { ops::dequantise(weight_, out); }
  void multiply(const Tensor& x, const Tensor& y) const override { ops::multiply(x, weight_, y); }
  ops::HeldWeight held() const override { return &weight_; }

 private:
  ops::Packed weight_;
};

template <typename Matrix>
std::unique_ptr<FrozenMatrix> take(ops::Arena& arena, const MatrixSpec& spec) {
  return std::make_unique<Matrix>(arena, spec);
}

constexpr std::array<WeightFormat, 3> kFormats = {{
    {0, nullptr, DirectMatmul::Always, false, take<DenseMatrix>},
    {4, ".weight.absmax", DirectMatmul::FewTokens, true, take<FourBitMatrix>},
    {8, ".SCB", DirectMatmul::Never, false, take<EightBitMatrix>},
}};
constexpr WeightFormat kPackedFormats = {0, nullptr, DirectMatmul::FewTokens, false, take<PackedMatrix>};

bool is_side_tensor(const std::string& name) {
  return name.find(".weight.") != std::string::npos || name.ends_with(".SCB") || name.ends_with(".weight_format") ||
         name.ends_with("rotary_emb.inv_freq");
}

// AutoGPTQ gave every module a bias, of zeros where the model has none.
std::set<std::string> empty_biases(const WeightFiles& files, const Architecture& model) {
  std::set<std::string> names;
  for (const ModulePlace& place : model.places()) {
    const std::string name = model.weight_path(place) + ".bias";
    if (!model.projection_of(place).bias && files.has(name) && !files.tensor(name).any().item<bool>())
      names.insert(name);
  }
  return names;
}

}  // namespace

void FrozenMatrix::quantise(const Tensor& /*weight*/) const { ensure(false, "a packed matrix is not quantised again"); }

FrozenMatrix::Parts FrozenMatrix::stored_parts(const WeightFiles& /*files*/, const std::string& /*module*/) const {
  throw std::logic_error("a packed matrix is read by find_packed");
}

NamedTensors FrozenMatrix::tensors_to_store(const std::string& /*module*/, const std::string& /*dtype*/) const {
  throw std::logic_error("a packed matrix is not stored again");
}

void FrozenMatrix::multiply(const Tensor& /*x*/, const Tensor& /*y*/) const {
  ensure(false, "only a format with a direct matmul multiplies");
}

const ops::FourBit* FrozenMatrix::four_bit() const {
  const ops::HeldWeight weight = held();
  return std::holds_alternative<const ops::FourBit*>(weight) ? std::get<const ops::FourBit*>(weight) : nullptr;
}

Tensor FrozenMatrix::dequantised() const {
  Tensor out = at::empty(shape_, device_);
  dequantise(out, 1);
  return out;
}

const WeightFormat& format_of(const std::optional<QuantizationConfig>& quantization, bool packed) {
  if (packed) return kPackedFormats;
  return kFormats.at(std::ranges::find(kFormats, quantization ? quantization->bits : 0, &WeightFormat::bits) -
                     kFormats.begin());
}

std::unique_ptr<FrozenMatrix> take_matrix(ops::Arena& arena, const MatrixSpec& spec) {
  return format_of(spec.quantization, spec.packing.has_value()).take(arena, spec);
}

std::unique_ptr<FrozenMatrix> new_matrix(at::Device device, const MatrixSpec& spec) {
  ops::Arena measure;
  take_matrix(measure, spec);
  ops::Arena arena(device, measure.peak());
  return take_matrix(arena, spec);
}

bool is_quantised(const WeightFiles& files, const std::string& module) {
  return std::ranges::any_of(kFormats, [&](const WeightFormat& format) {
    return format.marker != nullptr && files.has(module + format.marker);
  });
}

std::vector<int64_t> quantised_shape(const WeightFiles& files, const std::string& module) {
  const StoredModule stored{files, module};
  std::vector<int64_t> shape = stored.find(".weight").sizes().vec();
  for (const char* type : {"nf4", "fp4"}) {
    if (files.has(module + kQuantState + type)) shape = stored.quant_state(type).get<std::vector<int64_t>>("shape");
  }
  const int64_t most = 2 * static_cast<int64_t>(stored.find(".weight").nbytes());
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1 || shape[0] > most / shape[1])
    stored.refuse("has no valid shape");
  return shape;
}

Tensor dequantised_module(const WeightFiles& files, const Architecture& model, const std::string& module,
                          at::ScalarType dtype) {
  const StoredPacked stored = find_packed(files, model, module).value();
  Tensor values = at::empty({stored.rows, stored.columns}, dtype);
  ops::dequantise(stored.read(), values);
  return values;
}

Tensor stored_embedding(const WeightFiles& files, const Architecture& model) {
  const std::string module = model.embedding_path();
  if (find_packed(files, model, module)) return dequantised_module(files, model, module, at::kBFloat16);
  return files.floats(module + ".weight", {model.stored_vocabulary, model.hidden});
}

std::vector<std::string> weight_names(const WeightFiles& files, const Architecture& model) {
  const std::set<std::string> empty = model.stored_packing ? empty_biases(files, model) : std::set<std::string>();
  std::vector<std::string> names;
  for (const std::string& stored : files.names()) {
    const std::optional<std::string> name = model.stored_packing ? unpacked_name(files, stored) : stored;
    if (name && !is_side_tensor(*name) && !empty.contains(*name)) names.push_back(*name);
  }
  return names;
}

OrderedJson describe_for_transformers(const QuantizationConfig& quantization, const std::string& dtype,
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

}  // namespace finetune
