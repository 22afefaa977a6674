#include "kernels/random.h"
#include "serve/routes.h"

namespace finetune {
namespace {

constexpr size_t kMostTableRows = 4096;

// As `finetune predict` answers them, and with the same draws.
std::shared_ptr<Answers> answer_cells(Service& service, const ServedModel& model,
                                      const std::vector<OrderedJson>& rows) {
  const Config& config = model.config();
  const Prompter& prompter = model.prompter();
  std::vector<Generator::Request> requests;
  for (const OrderedJson& cells : rows) {
    const std::string name = fmt::format("row {} of the request", requests.size());
    try {
      TokenIds prompt = model.kind() == ServedModel::Kind::Reward ? prompter.with_answer(cells, name)
                                                                  : prompter.from_cells(cells, name);
      requests.push_back(make_request(model, std::move(prompt), std::nullopt, Sampling::of(config.generation),
                                      kernels::hash_combine(config.random_seed, requests.size())));
    } catch (const InputError& error) {
      throw Refusal(400, error.what());
    }
  }
  return std::make_shared<Answers>(service, model, prompter, std::move(requests));
}

// Ludwig names each field for the output feature.
OrderedJson prediction_of(const ServedModel& model, const Answer& answer) {
  const std::optional<FeatureConfig>& output = model.config().output_feature;
  const std::string name = output ? output->name : "output";
  if (model.kind() == ServedModel::Kind::Reward) return {{name + "_score", answer.prediction["score"]}};
  OrderedJson fields = {{name + "_predictions", answer.text}, {name + "_response", answer.text}};
  if (model.kind() == ServedModel::Kind::Generator) return fields;
  fields[name + "_probability"] = answer.prediction["probabilities"][answer.text];
  for (const auto& [label, probability] : answer.prediction["probabilities"].items())
    fields[fmt::format("{}_probabilities_{}", name, label)] = probability;
  return fields;
}

OrderedJson read_table(const OrderedJson& fields) {
  OrderedJson table = fields.value("dataset", fields);
  if (table.is_string()) {
    parse_json(table.get<std::string>(), "dataset");  // for its errors
    table = OrderedJson::parse(table.get<std::string>());
  }
  const auto is_list = [&](const char* key) { return table.contains(key) && table[key].is_array(); };
  const auto is_row = [&](const OrderedJson& row) { return row.is_array() && row.size() == table["columns"].size(); };
  if (!is_list("columns") || !is_list("data") || table["data"].empty() ||
      !std::all_of(table["columns"].begin(), table["columns"].end(), std::mem_fn(&OrderedJson::is_string)) ||
      !std::all_of(table["data"].begin(), table["data"].end(), is_row)) {
    throw Refusal(
        400, R"(`dataset` must be a table with rows, in pandas' `split` form: {"columns": [NAME], "data": [[CELL]]}.)");
  }
  if (table["data"].size() > kMostTableRows)
    throw Refusal(413, fmt::format("a table may have {} rows. Send it in parts.", kMostTableRows));
  return table;
}

}  // namespace

Reply predict_row(Service& service, const ServedModel& model, const OrderedJson& fields) {
  const std::shared_ptr<Answers> answers = answer_cells(service, model, std::vector(1, fields));
  return reply_at_the_end(answers, [&model, answers] { return prediction_of(model, answers->all().front()); });
}

Reply predict_table(Service& service, const ServedModel& model, const OrderedJson& fields) {
  const OrderedJson table = read_table(fields);
  std::vector<OrderedJson> rows;
  OrderedJson index = OrderedJson::array();
  for (const OrderedJson& cells : table["data"]) {
    index.push_back(rows.size());
    OrderedJson& row = rows.emplace_back(OrderedJson::object());
    for (size_t column = 0; column < cells.size(); ++column)
      row[table["columns"][column].get<std::string>()] = cells[column];
  }
  if (table.contains("index") && table["index"].size() == rows.size()) index = table["index"];
  const std::shared_ptr<Answers> answers = answer_cells(service, model, rows);
  return reply_at_the_end(answers, [&model, answers, index] {
    OrderedJson result = {{"index", index}};
    for (const Answer& answer : answers->all()) {
      const OrderedJson prediction = prediction_of(model, answer);
      OrderedJson columns;
      OrderedJson cells;
      for (const auto& [name, value] : prediction.items()) {
        columns.push_back(name);
        cells.push_back(value);
      }
      result["columns"] = columns;
      result["data"].push_back(cells);
    }
    return result;
  });
}

}  // namespace finetune
