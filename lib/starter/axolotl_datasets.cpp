#include "starter/axolotl_datasets.h"

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "hub/names.h"
#include "starter/chat_formats.h"
#include "starter/layout.h"

namespace finetune {
namespace {

// Stanford Alpaca's prompts, to the letter, since the tokens have to be the same.
constexpr const char* kAlpaca =
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n"
    "### Response:\n";
constexpr const char* kAlpacaNoInput =
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n";

OrderedJson template_keys(const std::string& text, const std::string& input, const std::string& target) {
  return {{"input_features", feature(input)}, {"output_features", feature(target)}, {"prompt", {{"template", text}}}};
}

OrderedJson document_keys(const std::string& column) { return {{"prompt", {{"text", {{"column", column}}}}}}; }

class AxolotlDataset {
 public:
  // `entry` is the dataset's key and a dot.
  AxolotlDataset(Translation& theirs, std::string entry)
      : theirs_(theirs),
        entry_(std::move(entry)),
        type_(theirs.take_text(entry_ + "type")),
        has_own_type_(theirs.peek(entry_ + "type").is_object()) {}

  // As the datasets library would find them.
  Paths paths(const std::string& usual_split) {
    const std::string path = text("path");
    Paths files;
    for (const OrderedJson& file : theirs_.peek(entry_ + "data_files"))
      files.push_back(file.is_string() ? file.get<std::string>() : "");
    if (theirs_.peek(entry_ + "data_files").is_object() || std::ranges::count(files, "") > 0) files.clear();
    if (!files.empty()) theirs_.take(entry_ + "data_files");
    const std::optional<std::string> local = theirs_.find_local(path);
    const bool is_format = path == "json" || path == "csv" || path == "parquet";
    const bool on_hub = !local && hub::is_repo_id(path) && path.find('/') != std::string::npos &&
                        !Regex::for_searching("\\.(?:jsonl?|csv|parquet|arrow|txt)$").is_found_in(path);
    std::string place = local.value_or(path);
    if (on_hub) {
      const std::string subset = files.empty() ? text("name") : "";
      const std::string revision = text("revision");
      place = "hf://" + path + (subset.empty() ? "" : "--" + subset) + (revision.empty() ? "" : "@" + revision);
    }
    // Files that are named are one split, whatever it is called.
    const bool has_splits = files.empty() && (on_hub || (local && fs::is_directory(*local)));
    for (std::string& file : files)
      file = is_format ? theirs_.find_local(file).value_or(file) : fmt::format("{}/{}", place, file);
    if (files.empty() && !place.empty()) files = {place};
    return with_splits(files, text("split", has_splits ? usual_split : ""), has_splits);
  }

  OrderedJson layout() {
    const std::string objective = theirs_.draft.keys.value("/trainer/type"_json_pointer, "");
    OrderedJson keys = objective.empty() ? supervised() : preferences(objective);
    if (keys.contains("/prompt/chat"_json_pointer)) choose_template(keys);
    return keys;
  }

 private:
  std::string text(const std::string& key, const std::string& fallback = "") {
    return theirs_.take_text(entry_ + key, fallback);
  }

  // A split may be a sum of slices, such as train[:10%]+validation.
  static Paths with_splits(const Paths& files, const std::string& sum, bool has_splits) {
    Paths paths;
    for (const std::string& term : sum.empty() ? Paths{""} : split(sum, '+')) {
      std::string part(trim(term));
      if (!has_splits) part.erase(0, part.find('['));
      for (const std::string& file : files) paths.push_back(part.empty() ? file : fmt::format("{}#{}", file, part));
    }
    return paths;
  }

  OrderedJson unknown_type(OrderedJson stand_in) {
    theirs_.refuse(entry_ + "type",
                   "this layout is not known. `finetune init --dataset` can read the columns themselves.");
    return stand_in;
  }

  // A type that is a map of fields and formats.
  OrderedJson own_format() {
    const std::string instruction = text("type.field_instruction", "instruction");
    const std::string system_column = text("type.field_system");
    const std::string system_prompt = text("type.system_prompt");
    std::string system = text("type.system_format", "{system}");
    replace_all(system, "{system}", system_column.empty() ? literal(system_prompt) : template_field(system_column));
    if (system_column.empty() && system_prompt.empty()) system.clear();
    const std::string input = template_field(text("type.field_input", "input"));
    const auto write = [&](std::string format) {
      replace_all(format, "{instruction}", "{\x01}");  // its column may be called `input`
      replace_all(format, "{input}", input);
      replace_all(format, "{\x01}", template_field(instruction));
      return system + format;
    };
    const std::string full = write(text("type.format", "{instruction} {input} "));
    const std::string shorter = write(text("type.no_input_format", "{instruction} "));
    const bool has_input = full.find(input) != std::string::npos && input != template_field(instruction);
    const bool always_short = !has_input && !theirs_.peek(entry_ + "type.no_input_format").is_null();
    OrderedJson keys = template_keys(always_short ? shorter : full, instruction, text("type.field_output", "output"));
    if (has_input && shorter.find(input) == std::string::npos) keys["prompt"]["no_input_template"] = shorter;
    return keys;
  }

  // OpenAI's and ShareGPT's names are read anyway.
  void accept_usual_turns() {
    for (const char* key : {"message_property_mappings.role", "message_field_role"})
      theirs_.accept(entry_ + key, {"role", "from"});
    for (const char* key : {"message_property_mappings.content", "message_field_content"})
      theirs_.accept(entry_ + key, {"content", "value"});
    for (const auto& [role, names] : {std::pair{"user", "user|human"},
                                      {"assistant", "assistant|gpt|model"},
                                      {"system", "system"},
                                      {"tool", "tool|observation|function_response"}}) {
      const OrderedJson given = theirs_.peek(entry_ + "roles." + role);
      const auto is_known = [known = Regex(names)](const OrderedJson& name) {
        return name.is_string() && known.matches_whole(name.get<std::string>());
      };
      if (std::all_of(given.begin(), given.end(), is_known)) theirs_.take(entry_ + "roles." + role);
    }
    theirs_.accept(entry_ + "roles_to_train", {OrderedJson::array({"assistant"}), OrderedJson::array({"gpt"})});
    for (const char* key : {"train_on_eos", "train_on_eot"}) theirs_.accept(entry_ + key, {"turn"});
    theirs_.accept(entry_ + "message_field_training", {"train", "training"});
    theirs_.accept(entry_ + "message_field_training_detail", {"train_detail", "training_detail"});
    theirs_.accept(entry_ + "field_tools", {"tools"});
    theirs_.accept(entry_ + "field_system", {"system"});
  }

  OrderedJson supervised() {
    if (has_own_type_) return own_format();
    if (type_ == "chat_template" || type_ == "sharegpt") {
      accept_usual_turns();
      return chat_keys(text("field_messages", type_ == "chat_template" ? "messages" : "conversations"));
    }
    if (type_ == "completion") return document_keys(text("field", "text"));
    if (type_ == "pretrain" || (type_.empty() && entry_.starts_with("pretraining")))
      return document_keys(text("text_column", "text"));
    if (type_.empty() || type_ == "input_output") return document_keys(type_.empty() ? "input_ids" : "text");
    OrderedJson keys = template_keys(kAlpaca, "instruction", "output");
    keys["prompt"]["no_input_template"] = kAlpacaNoInput;
    return type_ == "alpaca" ? keys : unknown_type(keys);
  }

  // A type such as chatml.intel names a prompt format, and then the public dataset whose columns it reads.
  OrderedJson preferences(const std::string& objective) {
    const std::string fields = has_own_type_ ? "type." : "";
    const std::string dataset = type_.substr(type_.find('.') + 1);
    const bool argilla = dataset == "argilla" && !type_.starts_with("chat_template");
    const std::string chosen =
        objective == "kto" ? text(fields + "field_completion", "completion") : text(fields + "field_chosen", "chosen");
    const auto exchange = [&](const std::string& prompt) {
      return exchange_keys(template_field(prompt), prompt, chosen, /*chats=*/true);
    };
    const std::map<std::string, std::string> prompts = {{"intel", "question"},
                                                        {"argilla", "instruction"},
                                                        {"icr", "input"},
                                                        {"ultra", "prompt"},
                                                        {"prompt_pairs", "prompt"}};
    OrderedJson keys;
    if (has_own_type_ || type_.starts_with("user_defined") || type_.starts_with("passthrough")) {
      keys = own_preferences(fields, chosen);
    } else if (type_.starts_with("bradley_terry")) {
      keys = exchange("input");
    } else if (type_.starts_with("chat_template") || dataset == "argilla_chat") {
      accept_usual_turns();
      keys = chat_keys(text("field_messages", "messages"));
      keys["output_features"] = feature(chosen);
    } else {
      keys = prompts.contains(dataset) ? exchange(prompts.at(dataset)) : unknown_type(exchange("prompt"));
    }
    if (argilla && objective != "kto")
      theirs_.differ(
          "The prompt is read from `instruction`. Axolotl would prefer a column `prompt`, `input` or `question`.");
    if (objective == "kto") {
      keys["trainer"]["label_column"] = text(fields + "field_label", "label");
    } else {
      keys["trainer"]["rejected_column"] = text(fields + "field_rejected", "rejected");
    }
    return keys;
  }

  // Plain text, with no chat template.
  OrderedJson own_preferences(const std::string& fields, const std::string& chosen) {
    const std::string prompt = text(fields + "field_prompt", "prompt");
    std::string format = text(fields + "prompt_format", "{prompt}");
    replace_all(format, "{prompt}", template_field(prompt));
    replace_all(format, "{system}", template_field(text(fields + "field_system", "system")));
    for (const std::string side : {"chosen", "rejected", "completion"})
      theirs_.accept(entry_ + fields + side + "_format", {"{" + side + "}"});
    return template_keys(format, prompt, chosen);
  }

  // The type's own format comes first, then the dataset's setting, then the config's.
  void choose_template(OrderedJson& keys) {
    const auto nearest_key = [&](const std::string& name) {
      theirs_.take(name);
      return theirs_.peek(entry_ + name).is_null() ? name : entry_ + name;
    };
    OrderedJson& chat = keys["prompt"]["chat"];
    if (const OrderedJson variables = theirs_.take(nearest_key("chat_template_kwargs")); !variables.empty())
      chat["template_kwargs"] = variables;
    const std::string jinja = theirs_.take_text(nearest_key("chat_template_jinja"));
    std::string key = nearest_key("chat_template");
    std::string name = theirs_.take_text(key, "tokenizer_default");
    if (type_.starts_with("chatml.") || type_.starts_with("llama3.") || type_ == "bradley_terry.llama3") {
      key = entry_ + "type";
      name = type_.starts_with("chatml.") ? "chatml" : "llama3";
    } else if (!jinja.empty()) {
      const std::optional<std::string> file = theirs_.find_local(jinja);
      chat[file ? "template_file" : "template_text"] = file.value_or(jinja);
      return;
    }
    const OrderedJson base = theirs_.peek("base_model");
    if (!name.starts_with("tokenizer_default"))
      use_chat_format(theirs_, key, name, base.is_string() ? base.get<std::string>() : "",
                      /*trims=*/!key.ends_with("type"), keys);
  }

  Translation& theirs_;
  std::string entry_;
  std::string type_;
  bool has_own_type_;
};

}  // namespace

std::vector<Translation::Dataset> axolotl_datasets(Translation& theirs, const std::string& list,
                                                   const std::string& split) {
  std::vector<Translation::Dataset> datasets;
  for (size_t i = 0; theirs.peek(fmt::format("{}.{}", list, i)).is_object(); ++i) {
    AxolotlDataset entry(theirs, fmt::format("{}.{}.", list, i));
    datasets.push_back({entry.paths(split), entry.layout()});
    if (datasets.back().paths.empty()) throw ConfigError("{}.{}: it has no path. Give it one.", list, i);
  }
  return datasets;
}

}  // namespace finetune
