#include "data/encode/picture_rows.h"
#include "kernels/random.h"
#include "serve/answers.h"

namespace finetune {
namespace {

constexpr size_t kMostTableRows = 4096;
constexpr size_t kLongestColumnName = 256;  // each row is given a copy

// The request that `finetune predict` makes for the row, with the same seed.
Generator::Request request_for_row(const ServedModel& model, const OrderedJson& cells, size_t row) {
  const Config& config = model.config();
  const Prompter& prompter = model.prompter();
  const std::string name = fmt::format("row {} of the request", row);
  for (const Table::Column& column : encoder_columns(config)) {
    if (!cells.contains(column.name)) continue;
    const bool of_pictures =
        !column.text_only && std::ranges::count(picture_columns(config), column.name, &Table::Column::name) > 0;
    const OrderedJson& cell = cells[column.name];
    check_before_tokenising(
        model, config.prompt.chat && column.name == config.prompt.chat->column ? without_pictures(cell) : cell, name,
        of_pictures || cuts_text(model, prompter));
  }
  Pictures pictures;
  TokenIds prompt = model.kind() == ServedModel::Kind::Reward ? prompter.with_answer(cells, name, &pictures)
                                                              : prompter.from_cells(cells, name, &pictures);
  Generator::Request request = make_request(model, std::move(prompt), std::nullopt, Sampling::of(config.generation),
                                            kernels::hash_combine(config.random_seed, row));
  request.pictures = std::move(pictures);
  return request;
}

void check_columns(size_t count) {
  if (count > kMostColumns) throw Refusal(413, fmt::format("a row may have {} columns. Send fewer.", kMostColumns));
}

// Ludwig names each field for the output feature.
OrderedJson prediction_of(const ServedModel& model, const Answer& answer) {
  const std::optional<FeatureConfig>& output = model.config().output_feature;
  const std::string name = output ? output->name : "output";
  if (model.kind() == ServedModel::Kind::Reward) return {{name + "_score", answer.scores.front()}};
  OrderedJson fields = {{name + "_predictions", answer.text}, {name + "_response", answer.text}};
  if (model.kind() == ServedModel::Kind::Generator) return fields;
  fields[name + "_probability"] = std::ranges::max(answer.scores);
  auto& members = fields.get_ref<OrderedJson::object_t&>();  // whose emplace_back searches no keys
  auto probability = answer.scores.begin();
  for (const auto& [label, ids] : model.classes())
    members.emplace_back(fmt::format("{}_probabilities_{}", name, label), *probability++);
  return fields;
}

void check_table(const OrderedJson& table) {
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
  check_columns(table["columns"].size());
  for (const OrderedJson& column : table["columns"]) {
    if (column.get_ref<const std::string&>().size() > kLongestColumnName)
      throw Refusal(400, fmt::format("a column's name may have {} bytes. Shorten it.", kLongestColumnName));
  }
}

}  // namespace

HttpResponse predict_row(Service& service, const ServedModel& model, const OrderedJson& fields) {
  check_columns(fields.size());
  const auto answers =
      std::make_shared<Answers>(service, model, model.prompter(), std::vector{request_for_row(model, fields, 0)});
  return respond_at_the_end(answers, [&model, answers] { return prediction_of(model, answers->all().front()); });
}

HttpResponse predict_table(Service& service, const ServedModel& model, const OrderedJson& fields) {
  const OrderedJson& given = fields.contains("dataset") ? fields["dataset"] : fields;
  const OrderedJson parsed =
      given.is_string() ? parse_ordered_json(given.get_ref<const std::string&>(), "dataset") : OrderedJson();
  const OrderedJson& table = given.is_string() ? parsed : given;
  check_table(table);
  const OrderedJson& names = table["columns"];
  std::vector<Generator::Request> requests;
  OrderedJson index = OrderedJson::array();
  for (const OrderedJson& cells : table["data"]) {
    OrderedJson::object_t row;
    row.reserve(cells.size());
    for (size_t column = 0; column < cells.size(); ++column)
      row.emplace_back(names[column].get<std::string>(), cells[column]);
    index.push_back(requests.size());
    requests.push_back(request_for_row(model, std::move(row), requests.size()));
  }
  if (table.contains("index") && table["index"].size() == requests.size()) index = table["index"];
  const auto answers = std::make_shared<Answers>(service, model, model.prompter(), std::move(requests));
  return respond_at_the_end(answers, [&model, answers, index] {
    OrderedJson result = {{"index", index}};
    for (const Answer& answer : answers->all()) {
      const OrderedJson prediction = prediction_of(model, answer);
      OrderedJson columns;
      OrderedJson cells;
      for (const auto& [name, value] : prediction.items()) {
        columns.push_back(name);
        cells.push_back(value);
      }
      result["columns"] = std::move(columns);
      result["data"].push_back(std::move(cells));
    }
    return result;
  });
}

}  // namespace finetune
