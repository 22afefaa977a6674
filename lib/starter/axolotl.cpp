#include "base/regex.h"
#include "base/strings.h"
#include "hub/names.h"
#include "starter/layout.h"
#include "starter/translation.h"

namespace finetune {
namespace {

OrderedJson chat_in(const std::string& column) { return {{"prompt", {{"chat", {{"column", column}}}}}}; }

// `entry` is the dataset's key and a dot.
std::string axolotl_path(Translation& theirs, const std::string& entry) {
  const std::string path = theirs.take_text(entry + "path");
  const std::string file = theirs.take_text(
      entry + (theirs.peek(entry + "data_files").size() == 1 && theirs.peek(entry + "data_files").is_array()
                   ? "data_files.0"
                   : "data_files"));
  if (theirs.peek(entry + "split") == "train") theirs.take(entry + "split");
  // The datasets library takes a format's name in place of a path.
  if (!file.empty() && (path == "json" || path == "csv" || path == "parquet"))
    return theirs.find_local(file).value_or(absolute_data_path(file));
  if (const auto local = theirs.find_local(path))
    return fs::is_directory(*local) && !file.empty() ? *local + "/" + file : *local;
  if (!hub::is_repo_id(path) || path.find('/') == std::string::npos ||
      Regex::for_searching("\\.(?:jsonl?|csv|parquet|arrow|txt)$").is_found_in(path))
    return path.empty() ? path : absolute_data_path(path);
  const std::string subset = file.empty() ? theirs.take_text(entry + "name") : "";
  const std::string revision = subset.empty() ? theirs.take_text(entry + "revision") : "";
  return "hf://" + path + (subset.empty() ? "" : "--" + subset) + (revision.empty() ? "" : "@" + revision) +
         (file.empty() ? "" : "/" + file);
}

// A type that is a map of fields and formats.
OrderedJson own_format(Translation& theirs, const std::string& type) {
  const std::string instruction = theirs.take_text(type + "field_instruction", "instruction");
  std::string format = theirs.take_text(type + "format", "{instruction}\n");
  replace_all(format, "{instruction}", template_field(instruction));
  replace_all(format, "{input}", template_field(theirs.take_text(type + "field_input", "input")));
  OrderedJson keys = exchange_keys("", instruction, theirs.take_text(type + "field_output", "output"), /*chats=*/false);
  keys["prompt"]["template"] = format;
  return keys;
}

// A type such as chatml.intel names a prompt format and then a public dataset's columns.
OrderedJson axolotl_preferences(Translation& theirs, const std::string& entry, const std::string& type) {
  const std::string fields = theirs.peek(entry + "type").is_object() ? entry + "type." : entry;
  const bool argilla = type.ends_with(".argilla");
  const bool unpaired = theirs.draft.keys["trainer"]["type"] == "kto";
  const std::string chosen =
      unpaired ? theirs.take_text(fields + "field_completion", "completion")
               : theirs.take_text(fields + "field_chosen",
                                  argilla && !type.starts_with("chat_template") ? "chosen_response" : "chosen");
  OrderedJson keys;
  if (type.starts_with("chat_template") || type.ends_with("argilla_chat")) {
    keys = chat_in(theirs.take_text(entry + "field_messages", "messages"));
    keys["output_features"] = OrderedJson::array({{{"name", chosen}}});
  } else {
    const std::string prompt = theirs.take_text(fields + "field_prompt", type.ends_with(".intel") ? "question"
                                                                         : argilla                ? "instruction"
                                                                         : type.ends_with(".icr") ? "input"
                                                                                                  : "prompt");
    keys = exchange_keys(template_field(prompt), prompt, chosen, /*chats=*/true);
  }
  if (!unpaired)
    keys["trainer"]["rejected_column"] =
        theirs.take_text(fields + "field_rejected", chosen == "chosen_response" ? "rejected_response" : "rejected");
  return keys;
}

OrderedJson axolotl_layout(Translation& theirs, const std::string& entry) {
  const std::string type = theirs.take_text(entry + "type");
  if (theirs.draft.keys.contains("trainer")) return axolotl_preferences(theirs, entry, type);
  if (theirs.peek(entry + "type").is_object()) return own_format(theirs, entry + "type.");
  if (type == "chat_template" || type.starts_with("sharegpt")) {
    if (theirs.peek(entry + "roles_to_train") == OrderedJson{"assistant"}) theirs.take(entry + "roles_to_train");
    // OpenAI's and ShareGPT's names are read anyway.
    for (const char* key : {"message_property_mappings.role", "message_property_mappings.content", "message_field_role",
                            "message_field_content"}) {
      const OrderedJson name = theirs.peek(entry + key);
      if (name == "role" || name == "content" || name == "from" || name == "value") theirs.take(entry + key);
    }
    return chat_in(theirs.take_text(entry + "field_messages", type == "chat_template" ? "messages" : "conversations"));
  }
  if (type == "completion" || type == "pretrain")
    return {
        {"prompt",
         {{"text", {{"column", theirs.take_text(entry + (type == "pretrain" ? "text_column" : "field"), "text")}}}}}};
  if (type.empty() || type == "input_output")
    return {{"prompt", {{"text", {{"column", type.empty() ? "input_ids" : "text"}}}}}};
  if (type == "alpaca") {
    theirs.remark("Alpaca's columns get a shorter prompt than Axolotl gives them: see `template`.");
  } else {
    theirs.drop(entry + "type",
                "this layout is not known, so Alpaca's columns are assumed. `finetune init --dataset` can guess the "
                "right ones.");
  }
  return exchange_keys("instruction: {instruction}\ninput: {input}", "instruction", "output", /*chats=*/false);
}

void axolotl_objective(Translation& theirs) {
  const std::string method = theirs.take_text("rl");
  if (method == "ipo") {
    theirs.draft.keys["trainer"] = {{"type", "dpo"}, {"dpo_loss_type", "ipo"}};
  } else if (method == "dpo" || method == "orpo" || method == "simpo" || method == "kto") {
    theirs.draft.set("trainer.type", method);
  } else if (!method.empty()) {
    theirs.drop("rl",
                "its rewards are Python's, so this config is for supervised training. docs/objectives.md has ours.");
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
                {"lora_target_modules", "adapter.target_modules"},
                {"lora_modules_to_save", "adapter.modules_to_save"},
                {"peft_use_dora", "adapter.use_dora"},
                {"peft_use_rslora", "adapter.use_rslora"},
                {"tokens", "model_parameters.new_tokens"},
                {"peft_trainable_token_indices", "adapter.trainable_token_indices"}});
  if (theirs.take_flag("lora_target_linear")) theirs.draft.set("adapter.target_modules", "all-linear");
  if (const std::string start = theirs.take_text("lora_model_dir"); !start.empty())
    theirs.carry("lora_model_dir", "adapter.pretrained_adapter_weights", theirs.find_local(start).value_or(start));
}

}  // namespace

void translate_axolotl(Translation& theirs, const ConfigSource& flags) {
  axolotl_objective(theirs);
  std::vector<Translation::Dataset> datasets;
  for (const char* list : {"datasets", "pretraining_dataset"}) {
    for (size_t i = 0; theirs.peek(fmt::format("{}.{}", list, i)).is_object(); ++i) {
      const std::string entry = fmt::format("{}.{}.", list, i);
      datasets.push_back({axolotl_path(theirs, entry), axolotl_layout(theirs, entry)});
    }
  }
  if (theirs.peek("test_datasets.0.split").is_null() || theirs.find_local(theirs.take_text("test_datasets.0.path"))) {
    if (const std::string path = axolotl_path(theirs, "test_datasets.0."); !path.empty())
      theirs.draft.keys["validation_set"] = path;
  }
  theirs.set_model_and_data(theirs.take_text("base_model"), datasets, flags);
  theirs.hold_out("val_set_size");
  axolotl_adapter(theirs);
  theirs.draft.set("trainer.epochs", 1);
  theirs.carry({{"sequence_len", "preprocessing.global_max_sequence_length"},
                {"num_epochs", "trainer.epochs"},
                {"micro_batch_size", "trainer.batch_size"},
                {"evals_per_epoch", "trainer.checkpoints_per_epoch"},
                {"early_stopping_patience", "trainer.early_stop"},
                {"rl_beta", "trainer.beta"},
                {"dpo_beta", "trainer.beta"},
                {"orpo_alpha", "trainer.orpo_beta"},
                {"simpo_gamma", "trainer.simpo_gamma"},
                {"dpo_label_smoothing", "trainer.dpo_label_smoothing"},
                {"kto_desirable_weight", "trainer.desirable_weight"},
                {"kto_undesirable_weight", "trainer.undesirable_weight"}});
  theirs.carry_optimizer("optimizer", "lr_scheduler", "cosine");
  if (theirs.take_flag("sample_packing"))
    theirs.drop("sample_packing",
                "rows are always packed, but a batch counts rows, not packs. For as many tokens in an update, raise "
                "trainer.batch_size.");
  if (theirs.take_text("chat_template", "tokenizer_default") != "tokenizer_default")
    theirs.drop("chat_template", "the model's own is used. For another, set prompt.chat.template_file.");
}

}  // namespace finetune
