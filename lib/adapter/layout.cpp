#include "adapter/layout.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

namespace finetune {
namespace {

constexpr int64_t kOffsetMultiple = 8;  // aligns the gradients that matmuls write

}  // namespace

std::string peft_key(const std::string& module_path, std::string_view tensor) {
  return fmt::format("base_model.model.{}.{}", module_path, tensor);
}

std::vector<int64_t> AdapterTensor::shape_in_peft() const {
  if (!is_of_experts()) return shape;
  return scale == 0 ? std::vector{shape[0] * shape[1], shape[2]} : std::vector{shape[1], shape[2] * shape[0]};
}

Tensor AdapterTensor::in_peft_order(const Tensor& flat) const {
  if (!is_of_experts() || scale == 0) return in(flat);
  return in(flat).unflatten(1, {interleaved, -1}).permute({2, 1, 3, 0});
}

void AdapterTensor::copy_from_peft(const Tensor& stored, const Tensor& flat) const {
  const Tensor own = in_peft_order(flat);
  is_of_experts() ? own.copy_(stored.view(own.sizes())) : own.narrow(0, 0, stored.size(0)).copy_(stored);
}

AdapterLayout::AdapterLayout(const Architecture& model, const Choice& choose, const AdapterStyle& style)
    : style_(style), module_prefix_(model.naming.module_prefix), layers_(model.depth()) {
  place_embeddings(model);
  if (style.scalar != ScalarUse::None) {
    place(scalar_ = {peft_key(style.scalar == ScalarUse::Reward ? "score" : "v_head", "weight"), {1, model.hidden}});
  }

  const auto remember = [&](const LoraTarget& target) {
    const std::optional<LoraShape> lora = choose(target);
    if (lora) shapes_[target.parameter] = *lora;
    return lora;
  };
  for (int64_t layer = 0; layer < model.depth(); ++layer) adapt_layer(model, layer, remember);
  if (const std::optional<LoraShape> lora = remember(head_target())) {
    place(head_lora_.emplace(adapt("lm_head", *lora, model.hidden, {.out = model.vocabulary})).a);
  }

  first_boosted_ = size_;
  if (head_lora_) place(head_lora_->b);
  for (auto& layer : layers_) {
    for (std::vector<Adapted>& group : layer) {
      for (Adapted& module : group) {
        place(module.b);
        if (style.dora) place(module.magnitudes);
      }
    }
  }
}

// PEFT wraps the experts' module once for each adapted parameter, so an earlier one lies in a later one's base_layer.
void AdapterLayout::adapt_layer(const Architecture& model, int64_t layer, const Choice& choose) {
  const std::vector<Projection>& projections = model.layer(layer).projections;
  const auto is_wrapped = [&](const Projection& experts) {
    const size_t next = experts.site + 1;
    return next < projections.size() && projections[next].role == ModuleRole::Experts &&
           choose(targets_of(model, layer, projections[next]).front());
  };
  for (const Projection& projection : projections) {
    std::vector<Adapted>& group = layers_[layer].emplace_back();
    for (size_t index = 0; const LoraTarget& target : targets_of(model, layer, projection)) {
      const Module& module = projection.modules[index++];
      const std::optional<LoraShape> lora = choose(target);
      if (!lora) continue;
      if (projection.role == ModuleRole::Experts) {
        const std::string path = target.module + (is_wrapped(projection) ? ".base_layer" : "");
        Adapted& all = group.emplace_back(adapt(path, *lora, projection.in, {.out = projection.out}));
        for (AdapterTensor* tensor : {&all.a, &all.b})
          tensor->shape.insert(tensor->shape.begin(), projection.stack.experts);
        if (projection.stack.interleaved) all.b.interleaved = std::ssize(projection.modules);
        place(all.a);
        continue;
      }
      group.push_back(adapt(target.module, *lora, projection.in, module));
      place(group.back().a, /*aligned=*/group.size() == 1);  // with no gap, the group's A is one matrix
      max_lora_rank_ = std::max(max_lora_rank_, (size_ - group.front().a.offset) / projection.in);
    }
  }
}

void AdapterLayout::place_embeddings(const Architecture& model) {
  const std::string embedding = model.naming.module_prefix + "embed_tokens";
  const std::vector<int64_t> matrix = {model.vocabulary, model.hidden};
  for (const bool frozen : {true, false}) {
    if (style_.embedding && style_.frozen_embedding == frozen)
      place(embedding_ = {peft_key(embedding, style_.embedding_tensor), matrix});
    if (style_.head && style_.frozen_head == frozen) place(head_ = {peft_key("lm_head", style_.head_tensor), matrix});
    if (frozen) first_trained_ = ops::round_up(size_, kOffsetMultiple);
  }
  if (!style_.embedding_ids.empty())
    place(embedding_rows_ = {peft_key(embedding, kTokenRows), {std::ssize(style_.embedding_ids), model.hidden}});
  if (!style_.head_ids.empty() && !style_.shared_rows)
    place(head_rows_ = {peft_key("lm_head", kTokenRows), {std::ssize(style_.head_ids), model.hidden}});
}

AdapterLayout::Adapted AdapterLayout::adapt(const std::string& path, const LoraShape& lora, int64_t in,
                                            const Module& module) const {
  return {{peft_key(path, "lora_A.weight"), {lora.lora_rank, in}},
          {peft_key(path, "lora_B.weight"), {module.out, lora.lora_rank}, 0, lora.scale},
          {style_.dora ? peft_key(path, "lora_magnitude_vector") : "", {module.out}},
          lora.scale,
          module.first_out};
}

std::optional<LoraShape> AdapterLayout::shape_of(const LoraTarget& target) const {
  const auto found = shapes_.find(target.parameter);
  return found == shapes_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<ops::LoraModule> AdapterLayout::head_lora(const Tensor& flat) const {
  if (!head_lora_ || !flat.defined()) return std::nullopt;
  return ops::LoraModule{head_lora_->a.in(flat), head_lora_->b.in(flat), head_lora_->scale};
}

void AdapterLayout::place(AdapterTensor& tensor, bool aligned) {
  tensor.offset = aligned ? ops::round_up(size_, kOffsetMultiple) : size_;
  size_ = tensor.offset + tensor.size();
  tensors_.push_back(tensor);
}

LoraGroup AdapterLayout::group(int64_t layer, size_t site, const Tensor& flat) const {
  const std::vector<Adapted>& adapted = layers_[layer][site];
  LoraGroup group;
  if (adapted.empty()) return group;
  AdapterTensor stacked = adapted.front().a;
  int64_t& lora_ranks = stacked.shape.end()[-2] = 0;
  for (const auto& [a, b, magnitudes, scale, first_out] : adapted) {
    group.modules.push_back({a.in(flat), b.in(flat), scale, lora_ranks, first_out, magnitudes.in(flat)});
    lora_ranks += group.modules.back().lora_rank();
  }
  group.a = stacked.in(flat);
  return group;
}

LayerLora AdapterLayout::layer(int64_t layer, const Tensor& flat) const {
  LayerLora groups;
  for (size_t site = 0; site < layers_[layer].size(); ++site) groups.push_back(group(layer, site, flat));
  return groups;
}

NamedTensors AdapterLayout::named(const Tensor& flat, const std::string& prefix) const {
  NamedTensors tensors;
  for (const AdapterTensor& tensor : tensors_) tensors[prefix + tensor.key] = tensor.in(flat);
  return tensors;
}

NamedTensors AdapterLayout::for_peft(const Tensor& flat) const {
  NamedTensors tensors;
  for (const AdapterTensor& tensor : tensors_) tensors[tensor.key] = tensor.for_peft(flat);
  return tensors;
}

Tensor AdapterLayout::read(const SafetensorsFile& checkpoint, const std::string& prefix) const {
  const Tensor flat = at::zeros({size_});
  for (const AdapterTensor& tensor : tensors_) {
    if (tensor.key == scalar_.key && !checkpoint.tensors().contains(prefix + tensor.key)) continue;
    tensor.in(flat).copy_(checkpoint.floats(prefix + tensor.key, tensor.shape));
  }
  return flat;
}

Tensor AdapterLayout::read_peft(const SafetensorsFile& file) const {
  const Tensor flat = at::zeros({size_});
  for (const AdapterTensor& tensor : tensors_) {
    if (tensor.key == scalar_.key && !file.tensors().contains(tensor.key)) continue;
    tensor.copy_from_peft(file.floats(tensor.key, tensor.shape_in_peft()), flat);
  }
  return flat;
}

std::optional<ops::LoraModule> AdapterValues::module(const ModulePlace& place) const {
  if (!flat.defined()) return std::nullopt;
  for (const ops::LoraModule& module : layout->group(place.layer, place.site, flat).modules) {
    if (place.expert >= 0) {
      return ops::LoraModule{module.a[place.expert], module.b[place.expert].narrow(0, place.first_out, place.out),
                             module.scale, 0, place.first_out};
    }
    if (module.first_out == place.first_out) return module;
  }
  return std::nullopt;
}

}  // namespace finetune
