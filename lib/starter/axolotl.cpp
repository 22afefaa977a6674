#include "base/strings.h"
#include "hub/hub.h"
#include "starter/axolotl_datasets.h"
#include "starter/training_arguments.h"
#include "text/tokenizers/settings.h"

namespace finetune {
namespace {

void axolotl_objective(Translation& theirs) {
  const std::string method = theirs.take_text("rl");
  if (method == "ipo") {
    theirs.draft.keys["trainer"] = {{"type", "dpo"}, {"dpo_loss_type", "ipo"}};
  } else if (method == "dpo" || method == "orpo" || method == "simpo" || method == "kto") {
    theirs.draft.set("trainer.type", method);
  } else if (!method.empty()) {
    theirs.refuse("rl", "its rewards are Python's, which cannot be run. docs/objectives.md has the rewards here.");
  } else if (theirs.take_flag("reward_model")) {
    theirs.draft.set("trainer.type", "reward");
  }
}

void axolotl_adapter(Translation& theirs) {
  const std::string kind = theirs.take_text("adapter");
  if (kind != "lora" && kind != "qlora")
    theirs.drop("adapter", "only LoRA is supported, so this config trains a LoRA adapter.");
  const bool four_bits = theirs.take_flag("load_in_4bit") || kind == "qlora";
  if (theirs.take_flag("load_in_8bit") || four_bits) theirs.draft.set("quantization.bits", four_bits ? 4 : 8);
  theirs.carry({{"lora_r", "adapter.r"},
                {"lora_alpha", "adapter.alpha"},
                {"lora_dropout", "adapter.dropout"},
                {"lora_modules_to_save", "adapter.modules_to_save"},
                {"peft_use_dora", "adapter.use_dora"},
                {"peft_use_rslora", "adapter.use_rslora"},
                {"tokens", "model_parameters.new_tokens"},
                {"peft_trainable_token_indices", "adapter.trainable_token_indices"}});
  if (theirs.take_flag("lora_target_linear")) {  // which adds to the list, and all but the head is linear
    const OrderedJson listed = theirs.take("lora_target_modules");
    OrderedJson targets = {"all-linear"};
    for (const OrderedJson& name : listed) {
      if (name == "lm_head" || name == "embed_tokens") targets.push_back(name);
    }
    theirs.draft.set("adapter.target_modules", "all-linear");
    theirs.carry("lora_target_modules", "adapter.target_modules", targets);
  } else {
    theirs.carry({{"lora_target_modules", "adapter.target_modules"}});
  }
  if (const std::string start = theirs.take_text("lora_model_dir"); !start.empty())
    theirs.carry("lora_model_dir", "adapter.pretrained_adapter_weights", theirs.find_local(start).value_or(start));
}

// TRL's trainers, with their defaults.
void axolotl_loss(Translation& theirs) {
  const std::string type = theirs.draft.keys["trainer"].value("type", "");
  if (type == "simpo") theirs.draft.keys["trainer"].update({{"beta", 0.1}, {"sft_weight", 1.0}});
  if (type == "orpo")
    theirs.differ("ORPO's supervised term covers the chosen answer. Axolotl's covers its prompt too.");
  theirs.carry({{"orpo_alpha", "trainer.beta"},
                {"dpo_beta", "trainer.beta"},
                {"rl_beta", "trainer.beta"},
                {"trl.beta", "trainer.beta"},
                {type == "simpo" ? "cpo_alpha" : "rpo_alpha", "trainer.sft_weight"},
                {"simpo_gamma", "trainer.simpo_gamma"},
                {"dpo_label_smoothing", "trainer.dpo_label_smoothing"},
                {"kto_desirable_weight", "trainer.desirable_weight"},
                {"kto_undesirable_weight", "trainer.undesirable_weight"}});
  theirs.accept("dpo_loss_type", {"sigmoid", OrderedJson::array({"sigmoid"})});
  if (type == "reward") theirs.accept("num_labels", {1});
}

void axolotl_rows(Translation& theirs) {
  theirs.draft.set("preprocessing.global_max_sequence_length", 512);
  theirs.carry({{"sequence_len", "preprocessing.global_max_sequence_length"}});
  if (theirs.take_text("excess_length_strategy") == "truncate") {
    theirs.differ("A long row loses the middle of its longest text. In Axolotl it loses its end.");
  } else {
    theirs.draft.set("preprocessing.drop_long_rows", true);
    if (theirs.peek("excess_length_strategy") == "raise")
      theirs.drop("excess_length_strategy", "long rows are dropped, with a warning.");
  }
  if (theirs.take_flag("curriculum_sampling")) theirs.draft.set("trainer.should_shuffle", false);
  if (theirs.take("shuffle_merged_datasets") == false && theirs.peek("curriculum_sampling") != true) {
    theirs.drop("shuffle_merged_datasets",
                "Axolotl's trainer still shuffles every epoch, and so does this one. For the files' order, set "
                "trainer.should_shuffle to false.");
  }
  if (theirs.take_flag("sample_packing"))
    theirs.drop("sample_packing",
                "rows are always packed, but a batch counts rows, not packs. For as many tokens in an update, raise "
                "trainer.batch_size.");
  for (const char* key : {"chat_template", "chat_template_jinja", "chat_template_kwargs"})
    theirs.take(key);  // if no rows are chats
}

// Most configs only repeat the tokenizer's own. And the token that ends a turn comes from the chat template here.
void axolotl_special_tokens(Translation& theirs) {
  for (const std::string name : {"bos_token", "eos_token"}) {
    const OrderedJson token = theirs.peek("special_tokens." + name);
    if (!token.is_string()) continue;
    const Config config = theirs.draft.check().config;
    const tokenizers::Settings own(fetch_model(config.base_model, ModelFiles::Description).folder);
    const bool ends_turns =
        name == "eos_token" && config.prompt.chat &&
        config.prompt.chat->template_text.value_or("").find(token.get<std::string>()) != std::string::npos &&
        std::ranges::count(own.added_tokens, token.get<std::string>(), &tokenizers::AddedToken::content) > 0;
    if (ends_turns || (own.named_tokens.contains(name) && token == own.named_tokens.at(name)))
      theirs.take("special_tokens." + name);
  }
}

// Axolotl rounds the warm-up down, and has one of 3%, up to 100 steps, unless it is given.
void axolotl_schedule(Translation& theirs) {
  carry_schedule(theirs, "lr_scheduler", "cosine");
  if (theirs.peek("lr_scheduler") == "constant") return;
  OrderedJson& scheduler = theirs.draft.keys["trainer"]["learning_rate_scheduler"];
  scheduler["warmup_rounding"] = "down";
  if (theirs.peek("warmup_steps").is_null() && theirs.peek("warmup_ratio").is_null())
    scheduler.update({{"warmup_fraction", 0.03}, {"max_warmup_updates", 100}});
}

}  // namespace

void translate_axolotl(Translation& theirs) {
  axolotl_objective(theirs);
  std::vector<Translation::Dataset> datasets = axolotl_datasets(theirs, "datasets", "train");
  std::ranges::move(axolotl_datasets(theirs, "pretraining_dataset", "train"), std::back_inserter(datasets));
  std::string base = theirs.take_text("base_model");
  if (const std::string revision = theirs.take_text("revision_of_model"); !revision.empty() && !theirs.find_local(base))
    base += "@" + revision;
  theirs.accept("tokenizer_config", {theirs.peek("base_model")});
  theirs.set_model_and_data(base, datasets, axolotl_datasets(theirs, "test_datasets", "test"));
  theirs.hold_out("val_set_size");
  axolotl_adapter(theirs);
  axolotl_rows(theirs);
  axolotl_special_tokens(theirs);
  axolotl_loss(theirs);
  theirs.draft.keys["trainer"].update({{"epochs", 1}, {"learning_rate", 2e-4}});
  if (theirs.peek("learning_rate").is_null()) theirs.differ("Axolotl requires a learning_rate. Here it is 0.0002.");
  theirs.carry({{"micro_batch_size", "trainer.batch_size"},
                {"batch_size", "trainer.effective_batch_size"},
                {"evals_per_epoch", "trainer.checkpoints_per_epoch"},
                {"early_stopping_patience", "trainer.early_stop"}});
  carry_optimizer(theirs, "optimizer", "num_epochs");
  axolotl_schedule(theirs);
}

}  // namespace finetune
