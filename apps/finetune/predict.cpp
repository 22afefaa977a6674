#include <unistd.h>

#include <iostream>

#include "base/stopwatch.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "commands.h"
#include "data/order.h"
#include "dist/rank.h"
#include "evaluate/evaluate.h"
#include "generate/answerer.h"
#include "grammar/answer_format.h"
#include "predictions_file.h"
#include "prompt_input.h"
#include "ranks.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr int64_t kLongestTypedPrompt = 8192;  // tokens; a terminal's line holds 4,096 bytes
constexpr int64_t kEmptyReasoningTokens = 20;  // the most that skip_reasoning adds

// Prints answers in the order of their rows. On a terminal, the first unfinished answer streams as it grows.
class Printer {
 public:
  Printer(const Options& options, const Prompter* prompter)
      : options_(options), prompter_(prompter), streams_(!options.json && isatty(STDOUT_FILENO) != 0) {}

  void add(int64_t row, std::span<const int32_t> answer, Generator::Status status) {
    const bool done = status != Generator::Status::Running;
    if (done) finished_[row] = {{"row", row}, {"response", prompter_->decode_answer(answer)}};
    if (options_.schema && status == Generator::Status::OutOfRoom) finished_[row]["cut_short"] = true;
    if (!done && row == next_ && streams_) {
      const std::string text =
          prompter_->decode_answer(answer, /*whole=*/false);  // its last character may be incomplete
      show(unicode::strip_right(text, [](char32_t code) { return code == unicode::kReplacement; }));
    }
    for (; finished_.contains(next_); ++next_) {
      const OrderedJson prediction = std::move(finished_.extract(next_).mapped());
      add(prediction, prediction["response"]);
    }
  }

  // Prints a finished prediction: `text`, or with --json the whole record.
  void add(const OrderedJson& prediction, const std::string& text) {
    if (options_.output) records_.push_back(prediction);
    show((options_.json ? dump_json(prediction) : text) + "\n");
    shown_ = 0;
  }

  // `inputs` has a row for each prediction, or none.
  void finish(const Records& inputs) const {
    if (options_.output) write_predictions(*options_.output, records_, inputs);
  }

 private:
  void show(std::string_view so_far) {
    const std::string_view fresh = so_far.substr(std::min(shown_, so_far.size()));
    fmt::print("{}", options_.json ? std::string(fresh) : printable(fresh));
    if (std::fflush(stdout) != 0) {
      if (errno == EPIPE)
        throw Error(static_cast<ExitCode>(exit_code_for_signal(SIGPIPE)), "standard output was closed by its reader.");
      throw MachineError("cannot write to standard output: {}. Send it elsewhere.",
                         std::generic_category().message(errno));
    }
    shown_ += fresh.size();
  }

  const Options& options_;
  const Prompter* prompter_;
  bool streams_;
  int64_t next_ = 0;
  size_t shown_ = 0;
  std::map<int64_t, OrderedJson> finished_;
  std::vector<OrderedJson> records_;
};

// Rank 0 reads the line, and every rank gets it. Nothing at the end of the input.
std::optional<std::string> read_line(Group& group, bool typed) {
  std::string line;
  if (typed && group.rank() == 0) std::cerr << "> " << std::flush;
  const bool read = group.rank() == 0 && std::getline(std::cin, line);
  if (line.ends_with('\r')) line.pop_back();
  return group.broadcast(read) ? std::optional(group.broadcast(line)) : std::nullopt;
}

using Respond = std::function<void(std::span<const TokenIds> prompts, int64_t first_row)>;

void converse(const Options& options, const Prompter& prompter, Dialogue& dialogue, Group& group,
              int64_t longest_prompt, const Respond& respond) {
  if (options.schema) longest_prompt -= kEmptyReasoningTokens;
  log::info("{} Ctrl-D ends.", dialogue.has_history()
                                   ? "Type your turn on each line. /clear starts anew, and /tool RESULT answers a call."
                                   : "Type a prompt on each line.");
  int64_t row = 0;
  while (const auto line = read_line(group, /*typed=*/true)) {
    const std::optional<TokenIds> prompt = dialogue.go_on(*line, longest_prompt);
    if (!prompt) continue;
    std::vector prompts(1, *prompt);
    if (options.schema) skip_reasoning(prompts, prompter);
    respond(prompts, row++);
  }
}

// A run whose user's turn is fixed, such as one that writes captions, needs no text beside --image.
bool takes_only_pictures(const Options& options, const Prompter& prompter) {
  return !options.images.empty() && prompter.needed_columns().empty();
}

std::vector<TokenIds> read_prompts(const Options& options, const TrainedRun& run, const Dialogue& dialogue,
                                   const std::optional<GivenColumns>& columns, Group& group) {
  std::vector<TokenIds> prompts;
  if (columns && !options.columns.empty()) {
    prompts = columns->prompts();
  } else if (!options.prompts.empty()) {
    for (const std::string& text : options.prompts) prompts.push_back(dialogue.alone(text));
  } else if (takes_only_pictures(options, dialogue.prompter())) {
    prompts.push_back(dialogue.alone(""));
  } else if (split_for(options) == RowChoice::Kind::Full) {
    const Config config = run.config().without_held_out_sets();
    const ModelText text = run.text();
    Prompter prompter(config, text);
    prompter.cut_long_prompts();
    prompts = prompter.read_files();
  } else if (options.split) {
    const Examples rows = run.choose_rows({*options.split, options.rows}).examples;
    for (const int64_t row : rows.rows()) prompts.push_back(question_of(rows[row]).prompt);
  } else {
    while (const auto line = read_line(group, /*typed=*/false)) prompts.push_back(dialogue.alone(*line));
  }
  if (prompts.empty())
    throw InputError("there are no prompts. Pass --prompt TEXT, or --dataset FILE, or pipe in one a line.");
  prompts.resize(std::min(std::ssize(prompts), options.rows.value_or(INT64_MAX)));
  return prompts;
}

// Only the output feature's answer is read, so the rows need not be pairs.
void predict_rewards(const Options& options, const TrainedRun& run, const Placement& place) {
  if (options.schema) throw ConfigError("--schema: a reward model does not answer. Leave the flag out.");
  if ((!options.names_dataset() && !options.split) || options.no_adapter) {
    throw ConfigError("a reward model scores answers, with its adapter. Pass --dataset FILE with prompts and answers.");
  }
  NumberedExamples rows;
  if (split_for(options) == RowChoice::Kind::Full) {
    Config config = run.config().without_held_out_sets();
    config.trainer.preference.rejected_column.clear();
    rows = load_rows(config, run.text(), options.rows);
  } else {
    const Examples pairs = run.choose_rows({split_for(options), options.rows}).examples;
    ExamplesBuilder chosen;
    for (const int64_t row : pairs.rows()) chosen.add(pairs[row], {.origin = pairs.tag(row).origin});
    rows = {std::move(chosen).finish(), ascending(pairs.count_rows())};
  }
  if (rows.rows.empty()) throw InputError("no row has an answer to score. Check the output feature's column.");
  BaseCache bases;
  const std::vector<double> scores = reward_scores(run, rows.examples, place, bases);
  if (place.world.rank != 0) return;
  const Records inputs = input_records(options, run, rows.examples);
  Printer printer(options, nullptr);
  for (size_t i = 0; i < scores.size(); ++i)
    printer.add({{"row", rows.rows[i]}, {"score", scores[i]}}, show(scores[i]));
  printer.finish(inputs);
}

// Nothing if a dataset's rows fill the prompt.
std::optional<GivenColumns> given_columns(const Options& options, const Prompter& prompter) {
  if (options.names_dataset() || options.split) return std::nullopt;
  return GivenColumns(options, prompter);
}

// With no prompts, a person will type them one at a time.
GenerationRequest request_for(const Options& options, const Prompter& prompter, const std::vector<TokenIds>& prompts) {
  GenerationRequest request = prompts.empty()
                                  ? GenerationRequest{std::min(prompter.context() - 1, kLongestTypedPrompt), 1}
                                  : GenerationRequest{std::ssize(std::ranges::max(prompts, {}, &TokenIds::size)),
                                                      std::min(options.batch_size, std::ssize(prompts))};
  request.grammar = schema_grammar(options, prompter);
  return request;
}

void predict(const Options& options, const TrainedRun& run, const Placement& place) {
  if (run.config().trainer.objective().reward_model()) return predict_rewards(options, run, place);
  const ModelText text = run.text();
  Prompter prompter(run.config(), text, run.taught_tokens());
  const Variant variant = options.no_adapter ? Variant::Base : Variant::Tuned;
  Group& group = *place.group;
  Printer printer(options, &prompter);
  Dialogue dialogue(options, prompter);
  const std::optional<GivenColumns> columns = given_columns(options, prompter);
  const bool reads_input =
      columns && options.prompts.empty() && options.columns.empty() && !takes_only_pictures(options, prompter);
  const bool typed = reads_input && group.broadcast(isatty(STDIN_FILENO) != 0);
  if (!typed) prompter.cut_long_prompts();  // a person who types can shorten a line
  std::vector<TokenIds> given = typed ? std::vector<TokenIds>() : read_prompts(options, run, dialogue, columns, group);
  const Records inputs = group.rank() == 0 ? input_records(options, run) : Records();
  if (options.schema) skip_reasoning(given, prompter);
  leave_room_to_answer(given, prompter.context());
  const GenerationRequest request = request_for(options, prompter, given);
  const auto for_prompts = [&](const Respond& respond) {
    typed ? converse(options, prompter, dialogue, group, request.longest_prompt, respond) : respond(given, 0);
  };

  BaseCache bases;
  if (run.config().classifies()) {
    Classifier classifier(run, variant, place, request.longest_prompt, bases);
    for_prompts([&](std::span<const TokenIds> prompts, int64_t row) {
      const auto labels = classifier(prompts);
      if (group.rank() != 0) return;
      for (const auto& [label, probabilities] : labels)
        printer.add({{"row", row++}, {"response", label}, {"probabilities", probabilities}}, label);
    });
  } else {
    Answerer answerer(run, variant, place, prompter, request, bases);
    const Stopwatch clock;
    int64_t tokens = 0;
    for_prompts([&](std::span<const TokenIds> prompts, int64_t first_row) {
      answerer.run(prompts, first_row, [&](int64_t row, std::span<const int32_t> answer, Generator::Status status) {
        if (group.rank() == 0) printer.add(row, answer, status);
        if (typed && status != Generator::Status::Running) dialogue.add_answer(prompter.decode_answer(answer));
        ++tokens;
      });
    });
    if (!typed)
      log::info("generated {} tokens at {:.1f} tokens/s", tokens, static_cast<double>(tokens) / clock.seconds());
  }
  if (group.rank() == 0) printer.finish(inputs);
}

}  // namespace

int run_predict(const Options& options) {
  if ((!options.prompts.empty() || !options.columns.empty()) && (options.names_dataset() || options.split)) {
    throw ConfigError("{} cannot be combined with --dataset or --split. Remove one.",
                      options.prompts.empty() ? "--column" : "--prompt");
  }
  if ((options.system_prompt || options.tools_file) && !options.columns.empty()) {
    throw ConfigError(
        "--system and --tools cannot be combined with --column. Give the columns `system` and `tools` too.");
  }
  if ((options.system_prompt || options.tools_file) && (options.names_dataset() || options.split)) {
    throw ConfigError("--system and --tools are not for a dataset. Give it the columns `system` and `tools`.");
  }
  if (!options.images.empty() && (options.names_dataset() || options.split))
    throw ConfigError("--image is not for a dataset. Give the dataset a column of pictures.");
  check_answers_file(options);
  return run_on_model_ranks(options,
                            [&](const TrainedRun& run, const Placement& place) { predict(options, run, place); });
}

}  // namespace finetune
