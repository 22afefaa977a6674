#include "adapter/initialisation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numbers>

#include "base/log.h"
#include "kernels/random.h"

namespace finetune {
namespace {

// As in PEFT: uniform within 1 / sqrt(in), or normal with a deviation of 1 / rank.
void draw_a(const Tensor& a, LoraInit init, uint64_t seed, const std::string& path) {
  uint64_t key = seed;
  for (const char letter : path) key = kernels::hash_combine(key, letter);
  const auto lora_rank = static_cast<double>(a.size(0));
  const float bound = 1 / std::sqrt(static_cast<float>(a.size(1)));
  const auto normal = [&](uint64_t bits) {
    const double angle = 2 * std::numbers::pi * kernels::unit_uniform(kernels::hash_combine(bits, 0));
    return static_cast<float>(std::sqrt(-2 * std::log(kernels::unit_uniform(bits))) * std::cos(angle) / lora_rank);
  };
  auto* values = a.data_ptr<float>();
  for (int64_t i = 0, count = a.numel(); i < count; ++i) {
    const uint64_t bits = kernels::hash_combine(key, i);
    values[i] = init == LoraInit::Gaussian ? normal(bits) : bound * kernels::signed_uniform(bits);
  }
}

// Makes scale * B A the nearest matrix of its rank to `target`, with the singular values split between A and B.
// The singular vectors come from the Gram matrix of the shorter side, which is many times quicker than a whole SVD.
void fit(const ops::LoraModule& module, const Tensor& target) {
  if (module.lora_rank() > std::min(target.size(0), target.size(1))) {
    throw ConfigError(
        "adapter.r: this init_lora_weights needs a rank of at most {}, the shortest side of a weight. Lower it.",
        std::min(target.size(0), target.size(1)));
  }
  const bool wide = target.size(0) < target.size(1);
  const Tensor tall = wide ? target.t() : target;
  const Tensor right = std::get<1>(at::linalg_eigh(tall.t().mm(tall))).slice(1, -module.lora_rank()).flip(1);
  const Tensor left = tall.mm(right);  // the left singular vectors, times the singular values
  const Tensor root = left.norm(2, 0).clamp_min(1e-30).sqrt();
  (wide ? module.a.t() : module.b).copy_(left / root / std::sqrt(module.scale));
  (wide ? module.b : module.a.t()).copy_(right * root / std::sqrt(module.scale));
}

// Fills the whole matrix, or those tokens' rows, whichever is defined. A new token starts as the mean of the others,
// which keeps its logit among theirs.
void start_embedding(WeightReader& reader, const std::string& module, const Tensor& whole,
                     const std::vector<int64_t>& ids, const Tensor& rows) {
  if (!whole.defined() && !rows.defined()) return;
  const Architecture& model = reader.setup().architecture;
  const Tensor matrix = whole.defined() ? whole : at::zeros({model.vocabulary, model.hidden});
  reader.read_embedding(module, matrix);
  const int64_t first_new = model.tokenizer.first_new;
  if (!model.tokenizer.ids.empty()) {
    matrix.slice(0, first_new, model.tokenizer.ids.back() + 1)
        .copy_(matrix.slice(0, 0, std::min(first_new, model.stored_vocabulary)).mean(0));
  }
  for (int64_t row = 0; row < std::ssize(ids); ++row) rows[row].copy_(matrix[ids[row]]);
}

// The file may lack a scalar head, and the rows of the last tokens. Those keep their initial values.
void copy_stored(const SafetensorsFile& file, const AdapterValues& values) {
  for (const AdapterTensor& tensor : values.layout->tensors()) {
    const auto stored = file.tensors().find(tensor.key);
    if (stored != file.tensors().end()) tensor.copy_from_peft(stored->second, values.flat);
  }
}

}  // namespace

InitialAdapter initialise_adapter(const PeftAdapter& adapter, const WeightFiles& files, const ModelSetup& setup,
                                  at::Device device, uint64_t seed) {
  const AdapterLayout& layout = adapter.layout;
  const Architecture& model = setup.architecture;
  const AdapterValues values{&layout, at::zeros({layout.size()})};
  const AdapterValues removed{&layout, adapter.removes() ? at::zeros({layout.size()}) : Tensor()};
  WeightReader reader(files, setup, device, removed);
  WeightReader host_reader(files, setup, at::kCPU);
  const AdapterStyle& style = layout.style();
  start_embedding(host_reader, model.embedding_path(), values.embedding(), style.embedding_ids,
                  layout.embedding_rows().in(values.flat));
  if (!style.shared_rows)
    start_embedding(host_reader, model.head_path(), values.head(), style.head_ids, layout.head_rows().in(values.flat));
  if (adapter.weights) {
    copy_stored(SafetensorsFile(*adapter.weights), values);
    return {values.flat};
  }
  if (const auto lora = layout.head_lora(values.flat)) draw_a(lora->a, adapter.init, seed, "lm_head");

  const bool fitted = adapter.init == LoraInit::Pissa || adapter.init == LoraInit::LoftQ;
  std::optional<ProgressBar> progress;
  if (fitted || layout.style().dora) progress.emplace("starting the adapter", model.depth());
  for (const ModulePlace& place : model.places()) {
    const std::optional<ops::LoraModule> module = values.module(place);
    if (!module || (place.expert >= 0 && place.first_out > 0)) continue;  // an expert's modules share their A
    const auto remove = [&] {
      const ops::LoraModule part = removed.module(place).value();
      part.a.copy_(module->a);
      part.b.copy_(module->b);
    };
    if (!fitted) draw_a(module->a, adapter.init, seed, model.module_path(place.layer, place.in_peft()));
    if (adapter.init == LoraInit::Pissa) {
      fit(*module, reader.original(place));
      remove();
    }
    // Each round quantises the weight minus the adapter, and fits the adapter to the weight minus the quantised part.
    for (int64_t round = 0; adapter.init == LoraInit::LoftQ && round < adapter.loftq_rounds; ++round) {
      if (round > 0) remove();
      fit(*module, reader.original(place).sub_(reader.held(place)->dequantised()));
    }
    if (layout.style().dora) {
      const Tensor weight = reader.held(place)->dequantised();
      add_low_rank(*module, 1, weight);
      module->magnitudes.copy_(weight.norm(2, 1));
    }
    if (progress) progress->update(place.layer);
  }
  return {values.flat, removed.flat};
}

}  // namespace finetune
