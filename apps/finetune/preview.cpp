#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "arch/model_text.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "commands.h"
#include "config_source.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/encode/feedback.h"
#include "data/encode/picture_rows.h"
#include "data/read/sources.h"
#include "gguf/base.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

struct Marks {
  std::string_view open;
  std::string_view close;
};

// Brackets work in a pipe and for any eyes. A terminal adds colour, which the data's own text cannot imitate.
Marks choose_marks() {
  const bool colour = isatty(STDOUT_FILENO) != 0 && !environment("NO_COLOR") && environment("TERM") != "dumb";
  return colour ? Marks{"\033[32m⟦", "⟧\033[0m"} : Marks{"⟦", "⟧"};
}

std::unique_ptr<Tokenizer> tokenizer_if_any(const fs::path& folder) {
  try {
    return load_tokenizer(folder);
  } catch (const InputError& error) {
    log::note("Showing token ids in place of text. {}", error.what());
    return nullptr;
  }
}

// Decoding may drop the space that starts a text, so a stretch is what it adds to the text of a few tokens before it.
std::string text_of(std::span<const int32_t> ids, size_t start, size_t end, const Tokenizer* tokenizer) {
  if (tokenizer == nullptr) return fmt::format(" {} ", fmt::join(ids.subspan(start, end - start), " "));
  std::string before;
  size_t from = start - std::min<size_t>(start, 16);
  for (const size_t earliest = from - std::min<size_t>(from, 3);; --from) {  // back to the start of a character
    before = tokenizer->decode(ids.subspan(from, start - from), false);
    if (from == earliest || !before.starts_with("\uFFFD")) break;
  }
  const std::string whole = tokenizer->decode(ids.subspan(from, end - from), false);
  return printable(unicode::repaired({std::ranges::mismatch(before, whole).in2, whole.end()}));
}

// What the example is besides its row, if anything.
OrderedJson describe(const Tag& tag, const Config& config) {
  constexpr std::array kRoles = {"", "chosen", "rejected", "desirable", "undesirable"};
  OrderedJson fields = OrderedJson::object();
  if (tag.dataset > 0) fields["dataset"] = config.datasets.at(tag.dataset - 1).name;
  if (tag.role != Role::Answer) fields["answer"] = kRoles.at(static_cast<size_t>(tag.role));
  return fields;
}

void print_marked(int64_t row, const OrderedJson& fields, const Example& example, const Tokenizer* tokenizer,
                  const Marks& marks, const PictureSet& pictures) {
  const auto [ids, labels] = example;
  std::string title = std::to_string(row);
  for (const OrderedJson& value : fields) title += ", " + printable(value.get<std::string>());
  fmt::print("--- row {}: {} tokens, {} learned ---\n", title, ids.size(),
             std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), kNoLabel));
  for (size_t start = 0, end = 0; start < ids.size(); start = end) {
    const bool learned = labels[start] != kNoLabel;
    const bool of_picture = is_picture_token(ids[start]);
    while (end < ids.size() && (labels[end] != kNoLabel) == learned && is_picture_token(ids[end]) == of_picture) ++end;
    if (of_picture) {
      const auto picture = pictures.among(ids.subspan(start, end - start)).front();
      fmt::print("⟨{}: {} tokens⟩", printable(picture->name), end - start);
      continue;
    }
    const Marks around = learned ? marks : Marks();
    fmt::print("{}{}{}", around.open, text_of(ids, start, end, tokenizer), around.close);
  }
  fmt::print("\n\n");
}

// A picture's tokens get the id that Transformers gives them.
void print_json(int64_t row, OrderedJson fields, const Example& example, const ModelText& model,
                const Tokenizer* tokenizer) {
  TokenIds ids(example.input_ids.begin(), example.input_ids.end());
  for (const auto& picture : model.pictures->among(ids)) fields["images"].push_back(picture->name);
  if (has_pictures(ids))
    std::ranges::replace_if(ids, is_picture_token, placeholder_id(model.pictures->processor(), *tokenizer));
  std::string more;
  for (const auto& [key, value] : fields.items()) more += fmt::format(R"(, "{}": {})", key, dump_json(value));
  fmt::print("{{\"row\": {}{}, \"input_ids\": [{}], \"labels\": [{}]}}\n", row, more, fmt::join(ids, ", "),
             fmt::join(example.labels, ", "));
}

// How a label is spelled depends on the other rows.
NumberedExamples rows_to_show(const Config& config, const ModelText& model, std::optional<int64_t> limit) {
  if (!config.classifies()) return load_rows(config, model, limit);
  const auto [all, rows] = load_rows(config, model, {});
  NumberedExamples shown;
  RowList first;
  std::map<int32_t, int64_t> counts;  // by dataset
  for (int64_t index = 0; index < all.size(); ++index) {
    if (++counts[all.tag(index).dataset] > limit.value_or(INT64_MAX)) continue;
    first.push_back(index);
    shown.rows.push_back(rows[index]);
  }
  shown.examples = respelled(all.select(first), classes_in(all, config), config);
  return shown;
}

}  // namespace

int run_preview(const Options& options) {
  const Config config = load_config(completed(options.config, Network::Allowed));
  require_data(config);
  const fs::path folder = fetch_base(config.base_model, ModelFiles::Description).folder;
  const Architecture architecture = read_architecture(folder, config.model_parameters);
  const ModelText model = model_text(architecture, config);
  const auto [examples, rows] = rows_to_show(config, model, options.rows);
  const std::unique_ptr<Tokenizer> tokenizer =
      options.json && model.pictures->all().empty() ? nullptr : tokenizer_if_any(model.folder);
  const Marks marks = choose_marks();
  if (!options.json) {
    log::info("{}", config.trainer.samples_answers()
                        ? "These are the prompts. The model learns from its own answers to them."
                        : "The model learns what is between ⟦ and ⟧, and only reads the rest.");
  }
  try {
    for (int64_t i = 0; i < examples.size(); ++i) {
      const OrderedJson fields = describe(examples.tag(i), config);
      Example shown = examples[i];
      if (config.trainer.samples_answers()) shown = {prompt_of(shown), shown.labels.first(shown.labels.size() - 1)};
      options.json ? print_json(rows[i], fields, shown, model, tokenizer.get())
                   : print_marked(rows[i], fields, shown, tokenizer.get(), marks, *model.pictures);
    }
    if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category());
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::broken_pipe) return 0;  // as after `| head`
    throw MachineError("Cannot write the rows: {}. Send the output elsewhere.", error.code().message());
  }
  return 0;
}

}  // namespace finetune
