#include <algorithm>
#include <cmath>

#include "base/regex.h"
#include "base/strings.h"
#include "starter/translation.h"
#include "text/chat.h"

// The optimizer, the schedule and the chat format, which both tools configure in much the same way.
namespace finetune {
namespace {

const std::string kScheduler = "trainer.learning_rate_scheduler.";

double number_or(const OrderedJson& value, double otherwise) {
  return value.is_number() ? value.get<double>() : otherwise;
}

void carry_length(Translation& theirs, const std::string& epochs_key) {
  const OrderedJson steps = theirs.take("max_steps");
  if (number_or(steps, 0) > 0) {
    theirs.carry("max_steps", "trainer.max_updates", steps);
    theirs.take(epochs_key);  // max_steps overrides it
    return;
  }
  const double epochs = number_or(theirs.peek(epochs_key), 1);
  if (epochs == std::ceil(epochs)) return theirs.carry({{epochs_key.c_str(), "trainer.epochs"}});
  theirs.carry(epochs_key, "trainer.epochs", std::ceil(epochs));
  if (!theirs.is_given("trainer.epochs") && !theirs.is_given("trainer.max_updates"))
    theirs.drop(epochs_key,
                "epochs are a whole number here, so the value is rounded up. trainer.max_updates can end one early.");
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

// The scheduler's settings are under lr_scheduler_kwargs. Any that is not taken here is reported as not carried over.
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

// Jinja for a format that writes `opening`, and then each turn as `before` ROLE `between` CONTENT `after`.
std::string turns_template(const char* opening, const char* before, const char* between, const char* content,
                           const char* after) {
  return fmt::format(
      "{0}{{% for message in messages %}}{{{{ '{1}' + message.role + '{2}' + {3} + '{4}' }}}}{{% endfor %}}"
      "{{% if add_generation_prompt %}}{{{{ '{1}assistant{2}' }}}}{{% endif %}}",
      opening, before, between, content, after);
}

// The other tools' names for chat formats, without their versions, and a marker that a prompt in each format has.
const std::multimap<std::string_view, std::string_view> kFormatMarkers = {{"gemma", "<start_of_turn>"},
                                                                          {"gemma", "<|turn>"},
                                                                          {"granite", "<|start_of_role|>"},
                                                                          {"llama", "[INST]"},
                                                                          {"llama", "<|start_header_id|>"},
                                                                          {"ministral", "[INST]"},
                                                                          {"mistral", "[INST]"},
                                                                          {"olmo", "<|assistant|>"},
                                                                          {"phi", "<|assistant|>"},
                                                                          {"phi", "<|im_sep|>"},
                                                                          {"qwen", "<|im_start|>"},
                                                                          {"smollm", "<|im_start|>"},
                                                                          {"smolvlm", "<end_of_utterance>"}};

// A prompt in the chat template of a local model. Empty if the model is not local, or has no template that works.
std::string sample_prompt(const Translation& theirs, const std::string& base_model) try {
  const std::optional<std::string> folder = theirs.find_local(base_model);
  return folder ? ChatTemplate(*folder).render_prompt(read_conversation({.turns = "Hello", .is_prompt = true})) : "";
} catch (const InputError&) {
  return "";
}

// Whether a format such as qwen3_nothink is the model's own, judging by the model's name or else its chat template.
bool is_own_format(const std::string& name, const std::string& base_model, const Translation& theirs) {
  const std::string stem = name.substr(0, name.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
  const std::optional<std::string> file = theirs.find_local(base_model + "/config.json");
  const std::string model = file ? fs::path(*file).parent_path().filename().string() : base_model;
  if (!stem.empty() && ascii_lower(model).find(stem) != std::string::npos) return true;
  const std::string prompt = sample_prompt(theirs, base_model);
  return std::ranges::any_of(kFormatMarkers, [&](const auto& format) {
    return format.first == stem && prompt.find(format.second) != std::string::npos;
  });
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
  const std::array known = {"adamw", "adam", "sgd", "lion"};
  const auto* kind =
      std::ranges::find_if(known, [&](const char* name) { return optimizer.find(name) != std::string::npos; });
  const bool plain =
      kind != known.end() &&
      !Regex::for_searching("galore|apollo|adopt|schedule_free|radam|grok|stable").is_found_in(optimizer);
  theirs.draft.set("trainer.optimizer.type", plain ? *kind : "adamw");
  if (!plain) theirs.drop(optimizer_key, "this optimizer is not supported, so adamw is used.");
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

void use_chat_format(Translation& theirs, const std::string& key, const std::string& name,
                     const std::string& base_model, bool trims, OrderedJson& layout) {
  if (!layout.contains("/prompt/chat"_json_pointer) || theirs.is_given("prompt.chat.template_file")) return;
  OrderedJson& chat = layout["prompt"]["chat"];
  if (name == "chatml") {
    chat["template_text"] = turns_template("", "<|im_start|>", R"(\n)", "message.content", R"(<|im_end|>\n)");
  } else if (name == "llama3") {
    chat["template_text"] = turns_template("{{ bos_token }}", "<|start_header_id|>", R"(<|end_header_id|>\n\n)",
                                           trims ? "(message.content | trim)" : "message.content", "<|eot_id|>");
  } else if (is_own_format(name, base_model, theirs)) {
    theirs.drop(key,
                "the model's own chat template is used, which may have another default system prompt or format for "
                "tools. For another, set prompt.chat.template_file.");
  } else {
    theirs.refuse(key, fmt::format("`{}` is neither chatml, llama3 nor the model's own format. Pass --set "
                                   "prompt.chat.template_file=FILE with it as Jinja.",
                                   name));
  }
}

}  // namespace finetune
