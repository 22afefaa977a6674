#pragma once

#include <memory>

#include "ops/quantised.h"
#include "weights/weight_files.h"

// The formats in which a frozen weight is stored and held. A format is one subclass of FrozenMatrix and one line of the
// table in formats.cpp. `module` is a path among the files' tensors, without ".weight".
namespace finetune {

// What a matrix holds. Without a quantization or a packing the matrix is dense, in `dtype`.
struct MatrixSpec {
  std::optional<QuantizationConfig> quantization;
  at::ScalarType dtype;
  int64_t out;
  int64_t in;
  std::optional<kernels::PackedFormat> packing;
};

// One module's frozen weight, as views of an arena.
class FrozenMatrix {
 public:
  using Parts = std::vector<std::pair<Tensor, Tensor>>;

  FrozenMatrix(const ops::Arena& arena, const MatrixSpec& spec) : shape_{spec.out, spec.in}, device_(arena.device()) {}
  virtual ~FrozenMatrix() = default;

  // `weight` is contiguous and on the same device. A packed matrix is never quantised here, nor stored again.
  virtual void quantise(const Tensor& weight) const;
  // out = weight * factor. Only a format that dequantises to FP8 takes a factor.
  virtual void dequantise(const Tensor& out, double factor) const = 0;
  // y = x weight', without dequantising, if the format has a DirectMatmul.
  virtual void multiply(const Tensor& x, const Tensor& y) const;
  // For the kernels that read the matrix as it is held.
  virtual ops::HeldWeight held() const = 0;
  const ops::FourBit* four_bit() const;  // null in any other format

  // The module's stored tensors, each beside the part of this matrix that it fills. A mismatch is an InputError.
  // packed_files.h finds a packed matrix's.
  virtual Parts stored_parts(const WeightFiles& files, const std::string& module) const;
  // The tensors to store for the module. `dtype` is the type that Transformers is to compute in.
  virtual NamedTensors tensors_to_store(const std::string& module, const std::string& dtype) const;

  Tensor dequantised() const;  // a new float32 matrix
  at::IntArrayRef shape() const { return shape_; }

 private:
  std::array<int64_t, 2> shape_;
  at::Device device_;
};

// When a matmul reads the weight as it is held, rather than a dequantised copy.
enum class DirectMatmul { Never, FewTokens, Always };

struct WeightFormat {
  int64_t bits;        // the quantization.bits that selects the format; 0 for none
  const char* marker;  // the files hold a module in this format if they have the tensor module + marker
  DirectMatmul direct;
  bool to_fp8;  // the weight can be dequantised to FP8
  std::unique_ptr<FrozenMatrix> (*take)(ops::Arena& arena, const MatrixSpec& spec);
};

const WeightFormat& format_of(const std::optional<QuantizationConfig>& quantization, bool packed);
std::unique_ptr<FrozenMatrix> take_matrix(ops::Arena& arena, const MatrixSpec& spec);
// A matrix with memory of its own.
std::unique_ptr<FrozenMatrix> new_matrix(at::Device device, const MatrixSpec& spec);

// These two are for bitsandbytes' formats.
bool is_quantised(const WeightFiles& files, const std::string& module);
// The [out, in] of a weight that the files hold quantised.
std::vector<int64_t> quantised_shape(const WeightFiles& files, const std::string& module);

// A packed weight's values, on the CPU.
Tensor dequantised_module(const WeightFiles& files, const Architecture& model, const std::string& module,
                          at::ScalarType dtype = at::kFloat);
// A view of the files, or a copy in bfloat16 of an embedding that is packed.
Tensor stored_embedding(const WeightFiles& files, const Architecture& model);
// The tensors' names, as they would be without quantisation: no scales, no settings, and no cached frequencies of RoPE.
std::vector<std::string> weight_names(const WeightFiles& files, const Architecture& model);

// config.json's quantization_config, for weights stored by tensors_to_store.
OrderedJson describe_for_transformers(const QuantizationConfig& quantization, const std::string& dtype,
                                      const std::vector<std::string>& plain_modules);

}  // namespace finetune
