// Shows the engine's insides to the Python tests.
//   probe CONFIG OUTPUT   the loss, the labels' logits and the adapter's gradients, for all training rows in one
//                         micro-batch; the adapter's start, the quantised form of the first layer's gate, and the
//                         values of all packed matrices
// Named probe_on_host, it runs the CUDA kernels' host build in place of the reference implementations.
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "adapter/initialisation.h"
#include "config/load.h"
#include "data/order.h"
#include "kernels/random.h"
#include "ops/dispatch.h"
#include "train/job.h"

namespace finetune {
namespace {

NamedTensors first_matrix(const WeightFiles& files, const ModelSetup& setup, at::Device device) {
  constexpr size_t kGateUpSite = 2;
  const auto places = setup.architecture.places({0, 1});
  const ModulePlace place = *std::ranges::find(places, kGateUpSite, &ModulePlace::site);
  const std::unique_ptr<FrozenMatrix> matrix = WeightReader(files, setup, device).held(place);
  NamedTensors tensors = {{"dequantised", matrix->dequantised()}};
  if (setup.quantization_of(place)) tensors.merge(matrix->tensors_to_store("gate", "float32"));
  for (const ModulePlace& each : setup.architecture.places()) {
    if (setup.architecture.packing_of(each))
      tensors["held/" + setup.architecture.weight_path(each)] =
          WeightReader(files, setup, device).held(each)->dequantised();
  }
  for (auto& [name, tensor] : tensors) tensor = tensor.cpu();
  return tensors;
}

// For each label of each row in turn, its index among the micro-batch's labels. A token is known by its dropout key,
// and by the length of its row where that changes RoPE: such a row is one node.
Tensor labels_in_row_order(const Packer& packer, const MicroBatch& micro_batch) {
  std::vector<int64_t> ends;  // by token: the position after its node
  for (const int64_t length : micro_batch.lengths)
    ends.insert(ends.end(), length, micro_batch.positions[ends.size()] + length);
  std::vector<int64_t> order;
  for (int64_t row = 0; row < packer.examples().size(); ++row) {
    const MicroBatch alone = packer.pack({&row, 1});
    for (const int64_t token : alone.label_tokens) {
      const auto closeness = [&](int64_t other) {
        return std::pair{micro_batch.dropout_keys[other] == alone.dropout_keys[token], ends[other] == alone.tokens()};
      };
      order.push_back(std::ranges::max_element(micro_batch.label_tokens, {}, closeness) -
                      micro_batch.label_tokens.begin());
    }
  }
  return at::tensor(order);
}

void probe(const std::string& config_file, const fs::path& output, bool on_host) {
  const Config config = load_config({.file = config_file});
  const Machine machine = Machine::survey(on_host ? DeviceChoice::Cpu : DeviceChoice::Auto, {});
  const at::Device device = machine.device({});
  if (device.is_cuda()) ops::activate_gpu(device);
  Job job(config, config.base_model, machine.hardware(1), 0);
  const WeightFiles files(config.base_model);
  follow_files(job.setup, files);
  const Examples& rows = job.training.examples();
  const Stage stage = job.plan({.rows = rows.size()}, {int64_t{1} << 40}, {}).stages.front();

  std::optional<ops::KernelsOnHost> kernels;
  if (on_host) kernels.emplace();
  Model model(stage.setup, job.adapter.layout, device, stage.budget.model, nullptr);
  const InitialAdapter start = initialise_adapter(job.adapter, files, stage.setup, device, config.random_seed);
  model.load(files, start.removed);
  model.prepare(1);
  model.parameters().copy_(start.values);
  model.refresh_embeddings();

  const MicroBatch micro_batch = job.training.pack(ascending(rows.size()));
  const Tensor order = labels_in_row_order(job.training, micro_batch);
  const auto labels = static_cast<double>(order.size(0));
  NamedTensors results;
  for (const auto& [key, values] : job.adapter.layout.for_peft(start.values)) results["start/" + key] = values;
  results.merge(first_matrix(files, stage.setup, device));
  ActiveMicroBatch active =
      model.begin(micro_batch, 0, ForwardMode::training_with(kernels::hash_combine(config.random_seed, 0)));
  model.forward(active);
  const Tensor hidden = active.hidden.narrow(0, 0, std::ssize(micro_batch.labels));
  std::vector<Tensor> logits;
  ops::for_chunks(hidden.size(0), VocabularyHead::chunk_tokens(model.setup()), [&](ops::RowRange chunk) {
    const ops::Arena::Scope scope(model.scratch());
    logits.push_back(model.head().logits(chunk(hidden)).cpu().clone());
  });
  results["logits"] = at::cat(logits).index_select(0, order);
  const Tensor loss = at::zeros({1}, device);
  model.score(active, micro_batch, NextTokenLoss({loss}, 1 / labels));
  model.backward(active);
  results["loss"] = loss.cpu().div(labels);
  const Tensor gradients = model.gradients().cpu();
  for (const AdapterTensor& tensor : job.adapter.layout.tensors()) {
    // PEFT saves the frozen matrix beside LoRA on lm_head.
    if (tensor.offset >= job.adapter.layout.first_trained()) results[tensor.key] = tensor.for_peft(gradients);
  }
  write_safetensors(output, results, {});
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  finetune::probe(argv[1], argv[2], std::string_view(argv[0]).ends_with("on_host"));
}
