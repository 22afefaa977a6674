#include "starter/draft.h"

#include <utility>

#include "arch/model_text.h"
#include "base/regex.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "data/encode/classes.h"
#include "data/read/sources.h"
#include "gguf/base.h"
#include "starter/layout.h"
#include "text/chat.h"
#include "text/chat_sources.h"

namespace finetune {
namespace {

// The top-level keys of each paragraph of the YAML, in order. Any other keys follow.
const std::vector<std::vector<std::string>> kParagraphs = {
    {"base_model", "dataset", "training_set", "validation_set", "test_set", "random_seed"},
    {"datasets", "prompt", "input_features", "output_features"},
    {"preprocessing"},
    {"quantization", "adapter", "model_parameters", "backend"},
    {"trainer"},
    {"generation"}};

// The sentences quote the user's column names, so line breaks are removed: they would end the comment.
std::string as_comments(const std::vector<std::string>& sentences) {
  constexpr size_t kWidth = 116;
  std::string text;
  for (std::string sentence : sentences) {
    for (const char* line_break : {"\n", "\u2028", "\u2029"}) replace_all(sentence, line_break, " ");
    std::string line = "#";
    for (const std::string& word : split(printable(sentence), ' ')) {
      if (line.size() + word.size() > kWidth) text += std::exchange(line, "#  ") + "\n";
      line += " " + word;
    }
    text += line + "\n";
  }
  return text;
}

}  // namespace

void Draft::set(const std::string& key, OrderedJson value) {
  OrderedJson* place = &keys;
  for (const std::string& name : split(key, '.')) place = &(*place)[name];
  *place = std::move(value);
}

void Draft::apply(const ConfigSource& flags) {
  Findings findings("the command line");
  const Node root = read_config_tree({.text = emit_yaml(keys), .overrides = flags.overrides}, findings);
  findings.throw_if_errors();
  keys = kinds::to_json(root);
}

// Copies the paths from the checked config, which has resolved them.
void Draft::make_paths_absolute() {
  static const Regex kPathKey(
      R"(/base_model|/dataset|/\w+_set|.*/(?:path|template_file|template_from|pretrained_adapter_weights))");
  const OrderedJson resolved = config_to_json(check().config);
  const OrderedJson leaves = keys.flatten();
  for (const auto& [key, value] : leaves.items()) {
    OrderedJson::json_pointer place(key);
    if (place.back().find_first_not_of("0123456789") == std::string::npos) place.pop_back();  // one of a list
    if (kPathKey.matches_whole(place.to_string()) && resolved.contains(place)) keys[place] = resolved[place];
  }
}

CheckedConfig Draft::check() const { return check_config({.text = emit_yaml(keys), .name = "the new config"}); }

std::string Draft::to_yaml() const {
  std::vector<std::string> blocks = {as_comments(header)};
  OrderedJson left = keys;
  for (const std::vector<std::string>& paragraph : kParagraphs) {
    std::string& block = blocks.emplace_back();
    for (const std::string& key : paragraph) {
      if (comments.contains(key)) block += as_comments(comments.at(key));
      if (left.erase(key) > 0) block += emit_yaml({{key, keys[key]}});
    }
  }
  if (!left.empty()) blocks.push_back(emit_yaml(left));
  std::erase(blocks, "");
  return join(blocks, "\n");
}

// Suggests a config from a look at the data and the base model.
namespace {

constexpr int64_t kLargeModel = 1'000'000'000;  // parameters
constexpr int64_t kDocumentRow = 2048;          // tokens
constexpr int64_t kSampledAnswer = 512;         // tokens: enough for some reasoning

int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// The longest, unless a few are far longer than the rest.
int64_t covering_length(std::vector<int64_t> lengths) {
  std::ranges::sort(lengths);
  return std::min(lengths.back(), 2 * lengths[(lengths.size() - 1) * 99 / 100]);
}

void choose_lengths(Draft& draft, const Config& config, const Examples& examples, int64_t context, bool has_pictures) {
  std::vector<int64_t> lengths;
  std::vector<int64_t> answers;
  for (int64_t index = 0; index < examples.size(); ++index) {
    lengths.push_back(std::ssize(examples[index].input_ids));
    answers.push_back(count_labels(examples[index]));
  }
  if (config.trainer.samples_answers()) {
    const int64_t answer = std::min(kSampledAnswer, context / 2);
    draft.set("generation.max_new_tokens", answer);
    draft.comments["generation"] = {"Training samples answers of up to this many tokens."};
    for (int64_t& length : lengths) length += answer;
  }
  const int64_t longest = std::ranges::max(lengths);
  // A picture is never cut, so a row with large pictures would be lost.
  const int64_t cap = std::min(round_up(has_pictures ? longest : covering_length(lengths), 64), context);
  const int64_t cut = std::ranges::count_if(lengths, [&](int64_t length) { return length > cap; });
  draft.set("preprocessing.global_max_sequence_length", cap);
  const std::string cuts = cut > 0 ? fmt::format(", and {} will be cut", cut) : "";
  draft.comments["preprocessing"].push_back(
      config.prompt.document_column ? fmt::format("A document of more than {} tokens becomes several rows.", cap)
                                    : fmt::format("The longest row has {} tokens{}.", longest, cuts));
  if (config.classifies() || config.trainer.samples_answers()) return;
  const int64_t answer = config.prompt.document_column ? 256 : round_up(covering_length(answers) * 3 / 2, 32);
  draft.keys["generation"] = {{"max_new_tokens", std::min(answer, context / 2)}, {"do_sample", false}};
}

void describe_pictures(Draft& draft, const PictureSet& pictures) {
  int64_t most = 0;
  for (const auto& picture : pictures.all()) {
    int64_t tokens = 0;
    for (const View& view : pictures.processor().views(picture->size)) tokens += view.tokens();
    most = std::max(most, tokens);
  }
  if (most == 0) return;
  draft.comments["preprocessing"].push_back(fmt::format(
      "A picture takes up to {} tokens. docs/vision.md shows how image_processor_kwargs can lower that.", most));
}

// Returns the share of the rows that is left for training.
double choose_split(Draft& draft, const Config& config, const DataSurvey& data) {
  if (config.dataset.empty() || !config.validation_set.empty() || !config.test_set.empty()) return 1;
  std::vector<std::string>& comments = draft.comments["preprocessing"];
  if (data.named_splits) {
    draft.set("preprocessing.split.type", "fixed");
    comments.emplace_back("The files' names say which rows are held out.");
    return 0.9;
  }
  // A few hundred rows measure a loss well enough.
  const int percent = data.rows < 20 ? 0 : data.rows < 2000 ? 10 : data.rows < 20'000 ? 5 : 1;
  const double training = (100 - (2 * percent)) / 100.0;
  draft.set("preprocessing.split.probabilities", {training, percent / 100.0, percent / 100.0});
  comments.push_back(percent == 0
                         ? fmt::format("With only {} to go by, none is held out.", data.rows)
                         : fmt::format("Of {} rows: the shares for training, validation and test.", data.rows));
  return training;
}

void choose_adapter(Draft& draft, int64_t parameters, const Architecture& model) {
  const std::string size = fmt::format("The base has {:.2g} billion parameters", static_cast<double>(parameters) / 1e9);
  const char* choice = ", and is not quantised. For less memory, add `quantization: {bits: 4}`.";
  if (model.comes_quantised()) {
    choice = ", and is quantised already.";
  } else if (parameters >= kLargeModel) {
    choice = ", and is held in 4 bits.";
    draft.set("quantization.bits", 4);
  }
  draft.comments["quantization"] = {size + choice};
  const bool many_experts = model.experts().count > 16;
  const int64_t lora_rank = many_experts ? 4 : 16;
  draft.keys["adapter"] = {
      {"type", "lora"}, {"r", lora_rank}, {"alpha", 2 * lora_rank}, {"dropout", 0}, {"target_modules", "all-linear"}};
  if (many_experts) {
    draft.comments["adapter"] = {fmt::format(
        "Each of a layer's {} experts gets an adapter of its own, so the rank is low.", model.experts().count)};
  }
}

// Small data gets small batches and more epochs, so that there are enough steps to learn from.
void choose_schedule(Draft& draft, const Config& config, int64_t rows, int64_t parameters) {
  const int64_t batch = rows < 200 ? 4 : rows < 2000 ? 8 : rows < 20'000 ? 16 : 32;
  const int64_t epochs = rows < 1000 ? 3 : rows < 10'000 ? 2 : 1;
  // Preferences and rewards move the model far at rates that suit supervised training.
  const double rate = !config.trainer.objective().supervised() ? (parameters < kLargeModel ? 1e-4 : 2e-5)
                                                               : (parameters < kLargeModel ? 5e-4 : 2e-4);
  draft.set("trainer.epochs", epochs);
  draft.set("trainer.effective_batch_size", batch);
  draft.set("trainer.learning_rate", rate);
  draft.set("trainer.learning_rate_scheduler", {{"warmup_fraction", 0.05}, {"decay", "cosine_once"}});
  draft.set("trainer.optimizer.type", "adamw");
  draft.set("trainer.gradient_clipping.clipglobalnorm", 1.0);
  if (epochs == 1) draft.set("trainer.checkpoints_per_epoch", 4);
  draft.comments["trainer"] = {
      fmt::format("About {} steps, with one cosine decay. The adapter with the best validation loss is kept.",
                  epochs * round_up(rows, batch) / batch)};
}

// Whether --set has already named all the columns.
bool has_layout(const Draft& draft) {
  return draft.has("/prompt/text") || draft.has("/prompt/chat/column") || draft.has("/prompt/chat/assistant") ||
         (draft.has("/output_features") && (draft.has("/input_features") || draft.has("/prompt/chat/user")));
}

// As --set has named them: one name, or a list.
std::optional<std::vector<std::string>> named_picture_columns(const Draft& draft) {
  const OrderedJson names = at_key(draft.keys, "prompt.image_columns");
  if (names.is_null() || names == "auto") return std::nullopt;
  return transformed(names, json_as_text);
}

RowLayout settle_layout(const DataSurvey& data, LayoutOptions options, const AskColumns& ask) {
  while (true) {
    try {
      return recognise_layout(data, options);
    } catch (const UnclearColumns& doubt) {
      ask(data, doubt, options.choice);
    }
  }
}

}  // namespace

Draft suggest_config(const ConfigSource& flags, ColumnChoice choice, const AskColumns& ask) {
  // The layout is not known yet, so the flags are checked with a placeholder layout.
  Draft draft;
  draft.keys = {{"adapter", {{"type", "lora"}}}};
  draft.apply(flags);
  Draft probe = draft;
  probe.keys["prompt"] = {{"text", {{"column", "text"}}}};
  for (const char* key : {"input_features", "output_features", "trainer"}) probe.keys.erase(key);
  const Config named = probe.check().config;
  std::vector<std::string> columns = choice.inputs;
  if (choice.target) columns.push_back(*choice.target);
  if (has_layout(draft) && !columns.empty())
    throw ConfigError("--input and --target cannot be combined with a --set that names the columns. Remove one.");
  const DataSurvey data(named, columns);
  const fs::path folder = fetch_base(named.base_model, ModelFiles::Description).folder;
  ModelParameters parameters_of_model = named.model_parameters;
  const OrderedJson from = at_key(draft.keys, "prompt.chat.template_from");
  if (from.is_string()) add_missing_tokens(from, folder, parameters_of_model.new_tokens);
  const Architecture model = read_architecture(folder, parameters_of_model);
  const std::optional<std::string> parent_template =
      flags.inheritance ? flags.inheritance->template_file : std::nullopt;
  const ModelText text = model_text(model, named);

  const LayoutOptions options{draft.has("/prompt/chat") || parent_template || ChatTemplate::is_in(text.folder),
                              /*needs_answers=*/true,
                              std::move(choice),
                              draft.keys.value("trainer", OrderedJson::object()),
                              named.preprocessing.similar_labels,
                              named_picture_columns(draft)};
  const RowLayout layout = has_layout(draft) ? RowLayout{OrderedJson::object()} : settle_layout(data, options, ask);
  draft.keys.update(layout.keys, /*merge_objects=*/true);
  draft.comments["prompt"] = layout.guesses;
  if (layout.keys.contains("output_features"))
    draft.comments["prompt"].emplace_back("For other columns, run `init` with --input COLUMN and --target COLUMN.");
  if (parent_template && draft.has("/prompt/chat") && !from.is_string() && !draft.has("/prompt/chat/template_text"))
    draft.set("prompt.chat.template_file", *parent_template);
  if (draft.has("/prompt/text")) draft.set("preprocessing.global_max_sequence_length", kDocumentRow);
  draft.apply(flags);

  const Config config = draft.check().config;
  if (config.prompt.names_images() && !model.vision) {
    throw InputError(
        "{}: {} holds pictures, which {} cannot see. Choose a model that can, such as Qwen/Qwen3.5-4B. To learn from "
        "the text alone, pass --set 'prompt.image_columns=[]'.",
        data.name, excerpt(config.prompt.image_columns->front()), named.base_model);
  }
  const Examples examples = load_rows(config, text, {}).examples;
  if (examples.size() == 0)
    throw InputError("{}: no row has anything to learn. Name the answer's column with --target.", data.name);
  if (config.classifies()) find_classes(examples, config);  // raises the errors that `train` would
  const int64_t parameters =
      model.parameters_in_layers() + (model.vocabulary * model.hidden * (model.tied_head ? 1 : 2));
  choose_lengths(draft, config, examples, config.max_length(model.context), !text.pictures->all().empty());
  describe_pictures(draft, *text.pictures);
  const double share = choose_split(draft, config, data);
  if (config.adapter.pretrained_adapter_weights) {
    draft.comments["quantization"] = {
        "The run trains this adapter further, so its base, its quantisation and its shape are the adapter's own."};
  } else {
    choose_adapter(draft, parameters, model);
  }
  choose_schedule(draft, config, std::llround(share * static_cast<double>(examples.count_rows())), parameters);
  draft.header = {"From `finetune init`. To see the rows as the model will: finetune preview --config THIS_FILE"};
  draft.apply(flags);
  return draft;
}

}  // namespace finetune
