// Shows the engine's insides to the Python tests.
//   probe CONFIG OUTPUT   the loss, the labels' logits and the adapter's gradients, for all training rows in one pass;
//                         and the 4-bit form of the first layer's first matrix
// Named probe_on_host, it runs the CUDA kernels' host build in place of the twins.
#include <ATen/ops/zeros.h>

#include "config/load.h"
#include "data/order.h"
#include "kernels/random.h"
#include "ops/dispatch.h"
#include "train/job.h"

namespace finetune {
namespace {

NamedTensors four_bit_form(const WeightFiles& files, const ModelSetup& setup, at::Device device) {
  const ProjectionShape& shape = setup.architecture.projections[kGateUp];
  const Module& module = shape.modules.front();
  const Tensor weight = files.floats(setup.architecture.weight_path(0, module.name + ".weight"), {module.out, shape.in});
  ops::Arena arena(device, 4 * weight.numel() + 4096);
  const bool nf4 = setup.quantization->quant_type == QuantType::Nf4;
  const auto form = ops::FourBit::take(arena, weight.numel(), nf4 ? ops::nf4_codebook() : ops::fp4_codebook(),
                                       setup.quantization->double_quant);
  const Tensor expanded = at::zeros(weight.sizes(), device);
  ops::quantize(weight.to(device, at::kFloat), form);
  ops::expand(form, expanded);
  return {{"codes", form.codes.cpu()}, {"absmax", form.absmax.cpu()}, {"expanded", expanded.cpu()}};
}

void probe(const std::string& config_file, const fs::path& output, bool on_host) {
  const Config config = load_config({.file = config_file});
  const Machine machine = Machine::survey(on_host ? DeviceChoice::Cpu : DeviceChoice::Auto, {});
  const at::Device device = machine.device({});
  if (device.is_cuda()) ops::activate_gpu(device);
  const Job job(config, config.base_model, machine.hardware(1), 0);
  const Examples& rows = job.training.examples();
  const Stage stage = job.plan({.rows = rows.size()}, {int64_t{1} << 40}, int64_t{1} << 40).stages.front();

  std::optional<ops::KernelsOnHost> kernels;
  if (on_host) kernels.emplace();
  const WeightFiles files(config.base_model);
  Model model(stage.setup, job.adapter.layout, device, stage.budget.model, nullptr);
  model.load(files);
  model.prepare(1);
  model.parameters().copy_(job.adapter.starting_values(config.random_seed));

  const Pass pass = job.training.pack(ascending(rows.size()));
  const auto labels = static_cast<double>(pass.labels.size());
  NamedTensors results = config.quantization ? four_bit_form(files, stage.setup, device) : NamedTensors();
  Flight flight = model.begin(pass, 0, kernels::fold(config.random_seed, 0));
  model.forward(flight);
  const Tensor hidden = flight.hidden.narrow(0, 0, std::ssize(pass.labels));
  ops::Arena room(device, 64 << 20);
  results["logits"] = Head{model.setup(), model.base(), room}.logits(hidden).cpu();
  const Tensor loss = at::zeros({1}, device);
  model.add_loss(flight, 1 / labels, loss);
  model.backward(flight);
  results["loss"] = loss.cpu().div(labels);
  results.merge(job.adapter.layout.named(model.gradients().cpu()));
  write_safetensors(output, results, {{"prefix", std::to_string(pass.prefix)}});
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  finetune::probe(argv[1], argv[2], std::string_view(argv[0]).ends_with("on_host"));
}
