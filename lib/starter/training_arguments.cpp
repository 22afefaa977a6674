#include "starter/training_arguments.h"

#include <algorithm>
#include <cmath>

#include "base/regex.h"

namespace finetune {
namespace {

const std::string kScheduler = "trainer.learning_rate_scheduler.";

double number_or(const OrderedJson& value, double otherwise) {
  return value.is_number() ? value.get<double>() : otherwise;
}

void carry_length(Translation& theirs, const std::string& epochs_key) {
  const OrderedJson updates = theirs.take("max_steps");
  if (number_or(updates, 0) > 0) {
    theirs.carry("max_steps", "trainer.max_updates", updates);
    theirs.take(epochs_key);  // which it overrides
    return;
  }
  const double epochs = number_or(theirs.peek(epochs_key), 1);
  if (epochs == std::ceil(epochs)) return theirs.carry({{epochs_key.c_str(), "trainer.epochs"}});
  theirs.carry(epochs_key, "trainer.epochs", std::ceil(epochs));
  if (!theirs.is_given("trainer.epochs") && !theirs.is_given("trainer.max_updates"))
    theirs.drop(epochs_key,
                "epochs are a whole number here, so it is rounded up. trainer.max_updates can end one early.");
}

// Transformers reads a warmup_steps below 1 as a share of the run.
void carry_warmup(Translation& theirs) {
  const OrderedJson ratio = theirs.take("warmup_ratio");
  const OrderedJson steps = theirs.take("warmup_steps");
  if (number_or(steps, 1) > 0 && !steps.is_null()) {
    theirs.carry("warmup_steps", kScheduler + (number_or(steps, 1) < 1 ? "warmup_fraction" : "warmup_updates"), steps);
  } else if (!ratio.is_null()) {
    theirs.carry("warmup_ratio", kScheduler + "warmup_fraction", ratio);
  }
  theirs.draft.set(kScheduler + "warmup_rounding", "up");
}

// Its settings are under lr_scheduler_kwargs. Any that is not taken here is listed.
void carry_decay(Translation& theirs, const std::string& key, const std::string& scheduler) {
  const double peak = theirs.draft.check().config.trainer.learning_rate;
  const auto setting = [&](const std::string& name, double usual) {
    return number_or(theirs.take("lr_scheduler_kwargs." + name), usual);
  };
  const auto decay = [&](const char* ours) { theirs.carry(key, kScheduler + "decay", ours); };
  if (scheduler == "constant_with_warmup") return;
  if (scheduler == "linear") return decay("linear");
  if (scheduler == "inverse_sqrt") return decay("inverse_sqrt_from_peak");
  if (scheduler == "polynomial") {
    decay("polynomial");
    theirs.carry(key, kScheduler + "polynomial_power", setting("power", 1));
    return theirs.carry(key, kScheduler + "polynomial_end_lr", setting("lr_end", 1e-7) / peak);
  }
  decay("cosine_once");
  if (scheduler == "cosine" || scheduler == "cosine_with_min_lr" || scheduler == "cosine_with_restarts") {
    theirs.accept("lr_scheduler_kwargs.num_cycles", {scheduler == "cosine_with_restarts" ? 1 : 0.5});
    const double share = setting("min_lr_rate", number_or(theirs.take("cosine_min_lr_ratio"), 0));
    if (const double lowest = setting("min_lr", share * peak); lowest > 0)
      theirs.carry(key, kScheduler + "eta_min", lowest);
    return;
  }
  theirs.drop(key,
              "no schedule here equals it, so the rate falls on one cosine. docs/configuration.md has the others.");
}

}  // namespace

void carry_optimizer(Translation& theirs, const std::string& optimizer_key, const std::string& epochs_key) {
  theirs.carry({{"learning_rate", "trainer.learning_rate"},
                {"gradient_accumulation_steps", "trainer.gradient_accumulation_steps"},
                {"neftune_noise_alpha", "model_parameters.neftune_noise_alpha"},
                {"loraplus_lr_ratio", "adapter.loraplus_lr_ratio"},
                {"seed", "random_seed"}});
  if (const OrderedJson norm = theirs.take("max_grad_norm"); !norm.is_null())  // 0 turns clipping off
    theirs.carry("max_grad_norm", "trainer.gradient_clipping.clipglobalnorm",
                 number_or(norm, 1) > 0 ? norm : OrderedJson());
  carry_length(theirs, epochs_key);

  const std::string optimizer = theirs.take_text(optimizer_key, "adamw");
  const std::array families = {"adamw", "adam", "sgd", "lion"};
  const auto* family =
      std::ranges::find_if(families, [&](const char* name) { return optimizer.find(name) != std::string::npos; });
  const bool plain =
      family != families.end() &&
      !Regex::for_searching("galore|apollo|adopt|schedule_free|radam|grok|stable").is_found_in(optimizer);
  theirs.draft.set("trainer.optimizer.type", plain ? *family : "adamw");
  if (!plain) theirs.drop(optimizer_key, "it is not supported, so adamw is used.");
  theirs.carry({{"weight_decay", "trainer.optimizer.weight_decay"}, {"adam_epsilon", "trainer.optimizer.eps"}});
  const OrderedJson first = theirs.take("adam_beta1");
  const OrderedJson second = theirs.take("adam_beta2");
  if (!first.is_null() || !second.is_null())
    theirs.carry("adam_beta1", "trainer.optimizer.betas",
                 {first.is_null() ? OrderedJson(0.9) : first, second.is_null() ? OrderedJson(0.999) : second});
}

void carry_schedule(Translation& theirs, const std::string& scheduler_key, const std::string& usual_scheduler) {
  const std::string scheduler = theirs.take_text(scheduler_key, usual_scheduler);
  if (scheduler != "constant") {
    carry_warmup(theirs);
    return carry_decay(theirs, scheduler_key, scheduler);
  }
  for (const char* key : {"warmup_steps", "warmup_ratio"}) {
    if (number_or(theirs.take(key), 0) > 0)
      theirs.drop(key,
                  "Transformers' `constant` schedule has no warm-up, so there is none here either. "
                  "`constant_with_warmup` has one.");
  }
}

}  // namespace finetune
