#include "run/loaded_model.h"

#include "base/log.h"
#include "base/strings.h"
#include "engine/self_check.h"
#include "engine/setup.h"

namespace finetune {
namespace {

constexpr int64_t kLeastMicroBatchTokens = 2048;

Config forward_only(Config config, const Hardware& hardware, int replicas, int64_t longest_row) {
  const int ranks = hardware.ranks / replicas;
  config.backend.replicas = replicas;
  if (std::ssize(config.backend.device_map) != ranks) config.backend.device_map.clear();
  if (!config.backend.pipelined() || ranks == 1) config.backend.max_memory.clear();
  config.backend.type = BackendType::Pipeline;
  config.trainer.recompute = Recompute::Full;  // full gradient checkpointing keeps the fewest activations
  config.trainer.pass_tokens = std::max(config.trainer.pass_tokens.value_or(kLeastMicroBatchTokens), longest_row);
  check_hardware(config, hardware);
  return config;
}

ModelSetup without_training(ModelSetup setup) {
  setup.trains = false;
  for (ops::AttentionSetup& attention : setup.attention)
    attention.cudnn = false;  // cuDNN's plans take longer to build than these forward passes to run
  return setup;
}

Workload one_row(const Config& config, int64_t length) {
  return {.longest_row = length,
          .rows = 1,
          .mean_row = static_cast<double>(length),
          .longest_prefix = length,
          .has_reference = config.trainer.has_reference()};
}

// Streams layers only if the model and its later use do not fit otherwise. A base that is already loaded stays as it
// is if it will do, or if another model has it `in_use`. `loaded` has that base's numbers of streamed layers, by rank.
Plan plan_forward(PlanRequest request, const LaterUse& later, const std::vector<int64_t>& loaded, bool in_use) {
  const std::optional<bool> offloads = request.config.trainer.offload_base;
  if (request.setup.target != at::kCUDA || offloads == false) return make_plan(request);
  request.workload.later = later;
  const auto fits_with = [&](const std::vector<int64_t>& streamed) {
    request.streamed = streamed;
    return fits(request);
  };
  const std::vector<int64_t> none(loaded.size());
  const bool keeps_loaded = !offloads && (in_use || (!fits_with(none) && fits_with(loaded)));
  request.streamed = keeps_loaded ? loaded : std::vector<int64_t>();
  if (!fits(request)) request.workload.later = {};  // the generator then says what is short
  return make_plan(request);
}

// A view of the same width, with at most about that many tokens.
View within(View view, int64_t tokens) {
  const int64_t rows = std::min(view.rows, ops::ceil_div(tokens, view.columns));
  return {{view.size.width, view.size.height / view.rows * rows}, rows, view.columns};
}

// Leaves room for a server's tower, on any view that a row can hold. Where the tower cannot be planned, or would take
// the KV cache's memory or make layers stream, the server still answers text.
void add_servers_tower(PictureSet& pictures, const PeftAdapter& adapter, const LaterUse& later, ModelSetup& setup,
                       PlanRequest& request) try {
  const auto fits_when = [&](bool resident) {
    PlanRequest trial = request;
    trial.workload.later = later;
    if (resident) trial.streamed.assign(request.mesh().stages, 0);
    return fits(trial);
  };
  if (adapter.changes_tower()) throw InputError("an adapter changes the vision tower. Merge the adapter in PEFT.");
  const bool resident = request.config.trainer.offload_base != true && fits_when(true);
  const View largest = within(pictures.processor().largest_view(), request.workload.longest_row);
  request.workload.pictures = PictureLoad::of_views_up_to(largest, setup);
  setup.sees_pictures = true;
  if (fits_when(resident)) return;
  throw InputError("the vision tower, of {}, does not fit beside the model. Lower --max_length.",
                   format_bytes(request.workload.pictures.tower.total()));
} catch (const InputError& error) {
  pictures.refuse_pictures(fmt::format("this server takes no pictures: {}", error.what()));
  log::warning("{}", pictures.blindness());
  setup.sees_pictures = false;
  request.workload.pictures = {};
}

}  // namespace

int64_t LoadedModel::bytes(const TrainedRun& run, const Hardware& hardware, int64_t longest_row) {
  const Config config = forward_only(run.config_for(Variant::Tuned), hardware, /*replicas=*/1, longest_row);
  ModelSetup setup = setup_for(run.base(Variant::Tuned), config, hardware);
  const PeftAdapter adapter = run.adapter(Variant::Tuned, setup.architecture);
  follow_files(setup, WeightFiles(run.base(Variant::Tuned)));
  return make_plan({config, without_training(setup), adapter.layout, one_row(config, longest_row),
                    std::vector(hardware.ranks, int64_t{1} << 44)})
      .peak();
}

LoadedModel::LoadedModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row,
                         BaseCache& bases, const LaterUse& later)
    : place_(place),
      config_(forward_only(run.config_for(variant), place.agreed_hardware(), place.world.size / place.replica().size(),
                           longest_row)),
      setup_(setup_for(run.base(variant), config_, place.agreed_hardware())),
      adapter_(run.adapter(variant, setup_.architecture)) {
  const WeightFiles files(run.base(variant));
  follow_files(setup_, files);
  keep_narrow_embeddings(setup_, files, adapter_.layout);
  place.open_links(config_.backend.mesh(place.world.size));
  choose_attention(place, config_.trainer, setup_);
  setup_ = without_training(setup_);
  PlanRequest request{config_,
                      setup_,
                      adapter_.layout,
                      one_row(config_, longest_row),
                      place.memory_limits(config_.trainer, bases.size()),
                      place.hosts(bases.size_on_host()),
                      estimate_rates(place.agreed_hardware(), setup_)};
  const std::shared_ptr<PictureSet> pictures = run.text().pictures;
  if (pictures->takes_only_requests()) {
    if (pictures->sees()) add_servers_tower(*pictures, adapter_, later, setup_, request);
  } else if (const Pictures known = pictures->all(); !known.empty()) {
    adapter_.check_for_pictures();
    setup_.sees_pictures = true;
    request.workload.pictures = PictureLoad::of(known, pictures->processor(), setup_);
  }
  if (setup_.sees_pictures)
    setup_.picture_features =
        std::make_shared<PictureFeatures>(pictures, setup_, files, place.device, place.world.local_size);
  plan_ = plan_forward(request, later, place.group->gather(bases.streamed_layers()), place.group->any(bases.in_use()));
  if (plan_.streaming) log::info("{}", describe_streaming(plan_));

  const Stage& stage = plan_.stage_of(place.world.rank);
  const BaseBytes loaded = bases.take(files, stage.setup, adapter_.layout, /*changed=*/false);
  Model& model = model_.emplace(stage.setup, adapter_.layout, place.device, stage.budget.model, nullptr, loaded);
  if (!loaded.defined()) model.load(files);
  bases.keep(model);
  if (adapter_.weights) model.parameters().copy_(adapter_.layout.read_peft(SafetensorsFile(*adapter_.weights)));
  model.refresh_embeddings();
  model.prepare(stage.budget.in_flight);
  check_layer(place, config_.trainer, model, adapter_.layout,
              /*generates=*/adapter_.layout.style().scalar != ScalarUse::Reward);
  place.group->barrier();
}

}  // namespace finetune
