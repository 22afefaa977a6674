#include "weights/weight_reader.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace finetune {
namespace {

constexpr int64_t kPieceBytes = 32 << 20;

}  // namespace

void add_low_rank(const ops::LoraModule& module, double factor, const Tensor& weight) {
  weight.addmm_(module.b.to(weight.device()), module.a.to(weight.device()), 1, factor * module.scale);
}

void WeightReader::transfer(const Tensor& mapped, const Tensor& target) {
  ops::for_chunks(mapped.numel(), kPieceBytes / target.element_size(), [&](ops::RowRange piece) {
    const Tensor from = piece(mapped.view(-1));
    const Tensor to = piece(target.view(-1));
    if (to.is_cuda()) {
      std::optional<Stage>& stage = stages_[pieces_++ % stages_.size()];
      if (!stage) stage = Stage{at::empty({kPieceBytes}, at::dtype(at::kByte).pinned_memory(true))};
      stage->copied.synchronize();
      to.copy_(stage->pinned.view(to.scalar_type()).narrow(0, 0, piece.count).copy_(from), /*non_blocking=*/true);
      stage->copied.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(to.device()));
    } else {
      to.copy_(from);
    }
    files_.release(from);
  });
}

void WeightReader::read_stored(const std::string& module, const FrozenMatrix& matrix) {
  for (const auto& [stored, part] : matrix.stored_parts(files_, module)) transfer(stored, part);
}

// The host dequantises a piece at a time, so the device needs no room for the codes.
void WeightReader::read_packed(const StoredPacked& stored, const Tensor& target) {
  const ops::Packed weight = stored.read();
  ops::for_chunks(stored.rows, ops::ceil_div(kPieceBytes / 4, stored.columns), [&](ops::RowRange rows) {
    const Tensor piece = target.is_cpu() ? rows(target) : at::empty({rows.count, stored.columns}, target.scalar_type());
    ops::dequantise(weight, piece, rows.first);
    files_.release(rows(weight.codes));
    if (!target.is_cpu()) transfer(piece, rows(target));
  });
}

void WeightReader::read(const std::string& module, const Tensor& target) {
  if (const std::optional<StoredPacked> stored = find_packed(files_, setup_.architecture, module)) {
    if (stored->rows == target.size(0) && stored->columns == target.size(1)) return read_packed(*stored, target);
    throw InputError("{}: {} is {} x {}, and config.json calls for {} x {}. Check that all files come from one model.",
                     files_.folder().string(), module, stored->rows, stored->columns, target.size(0), target.size(1));
  }
  if (!is_quantised(files_, module)) return transfer(files_.floats(module + ".weight", target.sizes()), target);
  const auto stored =
      new_matrix(device_, {setup_.architecture.stored_quantization, setup_.dtype, target.size(0), target.size(1)});
  read_stored(module, *stored);
  stored->dequantise(target, 1);
}

void WeightReader::read_embedding(const std::string& module, const Tensor& target) {
  const int64_t stored = setup_.architecture.stored_vocabulary;
  read(module, target.slice(0, 0, stored));
  target.slice(0, stored).zero_();
}

void WeightReader::read_unquantised(const ModulePlace& place, const Tensor& target) {
  const Tensor mapped = files_.floats(setup_.architecture, place);
  transfer(mapped.contiguous(), target);
  if (!mapped.is_contiguous()) files_.release(files_.tensor(files_.name_of(setup_.architecture, place))[place.expert]);
}

Tensor WeightReader::original(const ModulePlace& place) {
  const std::string module = setup_.architecture.weight_path(place);
  Tensor weight = at::empty({place.out, place.in}, device_);
  if (const std::optional<StoredPacked> stored = find_packed(files_, setup_.architecture, place)) {
    read_packed(*stored, weight);
  } else {
    is_quantised(files_, module) ? read(module, weight) : read_unquantised(place, weight);
  }
  return weight;
}

void WeightReader::fill(const ModulePlace& place, const FrozenMatrix& matrix) {
  const std::string module = setup_.architecture.weight_path(place);
  if (const auto removed = removed_ ? removed_(place) : std::nullopt) {
    const Tensor weight = original(place);
    add_low_rank(*removed, -1, weight);
    return matrix.quantise(weight);
  }
  if (setup_.architecture.packing_of(place)) {
    const auto parts = std::get<const ops::Packed*>(matrix.held())->parts();
    for (size_t i = 0; const Tensor& stored : find_packed(files_, setup_.architecture, place).value().read().parts()) {
      if (const Tensor& part = parts.at(i++); part.defined())
        transfer(stored.flatten().view(at::kByte), part.flatten().view(at::kByte));
    }
    return;
  }
  if (!place.is_quantisable() && setup_.architecture.comes_quantised()) return matrix.quantise(original(place));
  const bool as_stored = is_quantised(files_, module) || !setup_.quantization_of(place);
  if (as_stored && !files_.stacks(setup_.architecture, place)) return read_stored(module, matrix);
  const Tensor mapped = files_.floats(setup_.architecture, place);
  const bool narrow = device_.is_cuda() && mapped.element_size() == 2;  // a CPU quantises from float32
  const Tensor weight =
      at::empty(matrix.shape(), at::device(device_).dtype(narrow ? mapped.scalar_type() : at::kFloat));
  read_unquantised(place, weight);
  matrix.quantise(weight);
}

std::unique_ptr<FrozenMatrix> WeightReader::held(const ModulePlace& place) {
  MatrixSpec spec = setup_.matrix_of(place);
  spec.dtype = at::kFloat;
  auto matrix = new_matrix(device_, spec);
  fill(place, *matrix);
  return matrix;
}

}  // namespace finetune
