#include "vision/reader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

namespace finetune::vision {

Reader::Reader(const Architecture& model, const WeightFiles* files, ops::Arena& arena, at::ScalarType dtype)
    : setup_{.architecture = model}, files_(files), arena_(arena), dtype_(dtype) {
  if (files != nullptr) names_ = files->names();
}

std::string Reader::full_name(const std::string& name) const {
  const std::string module = name.substr(0, name.find('.') + 1);
  const bool is_bare = std::ranges::any_of(names_, [&](const std::string& each) { return each.starts_with(module); });
  return is_bare ? name : "model." + name;
}

Tensor Reader::stored(const std::string& name, at::IntArrayRef shape) {
  return files_ != nullptr ? files_->floats(full_name(name), shape) : at::empty(shape, at::kMeta);
}

Tensor Reader::stored_matrix(const std::string& module, int64_t out, int64_t in) {
  const std::string path = full_name(module);
  if (files_ == nullptr || !(is_quantised(*files_, path) || find_packed(*files_, setup_.architecture, path)))
    return stored(module + ".weight", {out, in});
  Tensor weight = at::empty({out, in}, at::kFloat);
  WeightReader(*files_, setup_, at::kCPU).read(path, weight);
  return weight;
}

float Reader::number(const std::string& name) { return files_ != nullptr ? stored(name, {}).item<float>() : 0; }

Tensor Reader::hold(const Tensor& stored, at::ScalarType dtype) {
  largest_ = std::max(largest_, stored.numel());
  Tensor held = arena_.take(stored.sizes(), dtype);
  if (files_ == nullptr) return held;
  held.copy_(stored);
  if (stored.is_contiguous()) files_->release(stored);
  return held;
}

Tensor Reader::hold_matrix(const Tensor& stored) { return hold(stored, dtype_).flatten(1); }
Tensor Reader::hold_floats(const Tensor& stored) { return hold(stored, at::kFloat).flatten(); }

Linear Reader::linear(const std::string& module, int64_t out, int64_t in, bool has_bias) {
  return {hold_matrix(stored_matrix(module, out, in)), has_bias ? floats(module + ".bias", out) : Tensor()};
}

LayerNorm Reader::layer_norm(const std::string& module, int64_t width, double eps) {
  return {floats(module + ".weight", width), floats(module + ".bias", width), eps};
}

ops::Norm Reader::weightless_norm(int64_t width, double eps) { return {hold_floats(at::ones({width})), width, eps}; }

void refuse(const Fields& config, const std::string& key, const std::string& reason) {
  throw InputError("{}: `{}` {}, so this model's vision tower is not supported. Use another model for pictures.",
                   config.source(), key, reason);
}

void require(const Fields& config, const std::string& key, const Json& value) {
  if (config.has(key) && config.json().at(key) != value)
    refuse(config, key, fmt::format("is {} and not {}", config.json().at(key).dump(), value.dump()));
}

int64_t divide_into_heads(const Fields& config, const Shape& shape) {
  if (shape.width % shape.heads != 0) config.fail("hidden_size", "must be a multiple of the number of heads");
  return shape.width / shape.heads;
}

double read_rope_theta(const Fields& config, const Shape& shape, double usual) {
  if (shape.head_size % 4 != 0) refuse(config, "hidden_size", "gives heads whose size is no multiple of 4");
  const Fields rope = config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const char* key : {"rope_type", "type"}) {
    if (rope.get<std::string>(key, "default") != "default") require(rope, key, "axial");
  }
  return rope.positive("rope_theta", config.positive("rope_theta", usual));
}

}  // namespace finetune::vision
