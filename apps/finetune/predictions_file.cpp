#include "predictions_file.h"

#include "report/report.h"

namespace finetune {
namespace {

// In a CSV file, each label's probability has a column of its own.
void spread_probabilities(OrderedJson& prediction) {
  const OrderedJson probabilities = prediction.value("probabilities", OrderedJson::object());
  prediction.erase("probabilities");
  for (const auto& [label, probability] : probabilities.items())
    prediction[prediction.contains(label) ? "probability_" + label : label] = probability;
}

}  // namespace

Records input_records(const Options& options, const TrainedRun& run, Examples examples) try {
  if (!options.output || (!options.names_dataset() && !options.split)) return {};
  if (examples.size() == 0 && split_for(options) == RowChoice::Kind::Full) return read_records(run.config());
  if (examples.size() == 0) examples = run.choose_rows({split_for(options), options.rows}).examples;
  return records_of(run.config(), examples, examples.rows());
} catch (const InputError& error) {
  log::warning("{} will have the answers without the input's columns. {}", options.output.value(), error.what());
  return {};
}

void write_predictions(const fs::path& path, std::vector<OrderedJson> predictions, const Records& inputs) {
  std::set<std::string> own;
  for (OrderedJson& prediction : predictions) {
    if (!names_json_lines(path)) spread_probabilities(prediction);
    for (const auto& entry : prediction.items()) own.insert(entry.key());
  }
  for (const std::string& column : inputs.columns) {
    std::string name = column;
    while (own.contains(name) || (name != column && std::ranges::count(inputs.columns, name) > 0))
      name.insert(0, "input_");
    own.insert(name);
    if (name != column) log::note("the input's column {} is {} in {}.", excerpt(column), excerpt(name), path.string());
    for (size_t row = 0; row < predictions.size(); ++row)
      predictions[row][name] = inputs.rows.at(row).value(column, OrderedJson());
  }
  write_records(path, predictions);
}

}  // namespace finetune
