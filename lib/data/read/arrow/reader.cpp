#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/feather.h>
#include <arrow/ipc/options.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/table.h>
#include <fmt/format.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>

#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/unicode.h"
#include "data/read/json_scanner.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

using arrow::Array;
using arrow::Type;
using Kind = Cell::Kind;

// What Arrow says of a file that it cannot read.
struct Unreadable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(const arrow::Status& status) {
  if (status.IsOutOfMemory() || status.IsCapacityError()) throw std::bad_alloc();
  if (!status.ok()) throw Unreadable(status.message());
}

template <typename T>
T value_of(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

template <typename T>
const T& as(const Array& array) {
  return static_cast<const T&>(array);  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast): by type_id()
}

// Appends text as it is, and all else as the JSON reader would give it.
Kind append_cell(const Array& array, int64_t row, std::string& out);

Kind append_json(const Array& array, int64_t row, std::string& out) {
  std::string text;
  const Kind kind = append_cell(array, row, text);
  if (kind == Kind::Text) {
    append_json_string(out, text);
  } else {
    out += kind == Kind::Missing ? "null" : text;
  }
  return kind;
}

template <typename Strings>
Kind append_text(const Array& array, int64_t row, std::string& out) {
  out += as<Strings>(array).GetView(row);
  return Kind::Text;
}

// With the fewest digits that read back as the same number, and a point, as in Python.
template <typename Number>
Kind append_real(Number number, std::string& out) {
  if (std::isnan(number)) return Kind::Missing;
  const std::string text = fmt::format("{}", number);
  out += text + (text.find_first_of(".ei") == std::string::npos ? ".0" : "");
  return Kind::Json;
}

template <typename Lists>
Kind append_list(const Array& array, int64_t row, std::string& out) {
  const auto& lists = as<Lists>(array);
  out += '[';
  for (int64_t i = 0; i < lists.value_length(row) && out.size() <= kMaxCellBytes; ++i) {  // the table refuses more
    append_json(*lists.values(), lists.value_offset(row) + i, out.append(i == 0 ? "" : ", "));
  }
  out += ']';
  return Kind::Json;
}

// A struct has every key that any row had, so those that are null in this row are left out.
Kind append_struct(const arrow::StructArray& structs, int64_t row, std::string& out) {
  const char* separator = "";
  out += '{';
  for (int i = 0; i < structs.num_fields(); ++i) {
    if (structs.field(i)->IsNull(row)) continue;
    append_json_string(out.append(std::exchange(separator, ", ")), structs.type()->field(i)->name());
    append_json(*structs.field(i), row, out.append(": "));
  }
  out += '}';
  return Kind::Json;
}

Kind append_map(const arrow::MapArray& maps, int64_t row, std::string& out) {
  out += '{';
  for (int64_t i = 0; i < maps.value_length(row) && out.size() <= kMaxCellBytes; ++i) {
    std::string key;
    append_cell(*maps.keys(), maps.value_offset(row) + i, key);
    append_json_string(out.append(i == 0 ? "" : ", "), key);
    append_json(*maps.items(), maps.value_offset(row) + i, out.append(": "));
  }
  out += '}';
  return Kind::Json;
}

// The datasets library stores values of unlike shapes, its Json feature, as text of this type.
constexpr std::string_view kJsonType = "arrow.json";

Kind append_extension(const arrow::ExtensionArray& array, int64_t row, std::string& out) {
  std::string text;
  Kind kind = append_cell(*array.storage(), row, text);
  if (kind == Kind::Text && array.extension_type()->extension_name() == kJsonType && Json::accept(text)) {
    const std::string json = text;
    kind = JsonScanner(json, "a Json cell").read_cell(text);
  }
  out += text;
  return kind;
}

Kind append_cell(const Array& array, int64_t row, std::string& out) {
  if (array.IsNull(row)) return Kind::Missing;
  switch (array.type_id()) {
    case Type::STRING:
    case Type::BINARY:
      return append_text<arrow::BinaryArray>(array, row, out);
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:
      return append_text<arrow::LargeBinaryArray>(array, row, out);
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW:
      return append_text<arrow::BinaryViewArray>(array, row, out);
    case Type::INT32:  // token ids, which are too many to go through a Scalar
      out += std::to_string(as<arrow::Int32Array>(array).Value(row));
      return Kind::Json;
    case Type::INT64:
      out += std::to_string(as<arrow::Int64Array>(array).Value(row));
      return Kind::Json;
    case Type::INT8:  // attention masks
      out += std::to_string(as<arrow::Int8Array>(array).Value(row));
      return Kind::Json;
    case Type::FLOAT:
      return append_real(as<arrow::FloatArray>(array).Value(row), out);
    case Type::DOUBLE:
      return append_real(as<arrow::DoubleArray>(array).Value(row), out);
    case Type::LIST:
      return append_list<arrow::ListArray>(array, row, out);
    case Type::LARGE_LIST:
      return append_list<arrow::LargeListArray>(array, row, out);
    case Type::FIXED_SIZE_LIST:
      return append_list<arrow::FixedSizeListArray>(array, row, out);
    case Type::STRUCT:
      return append_struct(as<arrow::StructArray>(array), row, out);
    case Type::MAP:
      return append_map(as<arrow::MapArray>(array), row, out);
    case Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      return append_cell(*coded.dictionary(), coded.GetValueIndex(row), out);
    }
    case Type::EXTENSION:
      return append_extension(as<arrow::ExtensionArray>(array), row, out);
    default:
      if (arrow::is_nested(array.type_id())) throw Unreadable("a column has the type " + array.type()->ToString());
      out += value_of(array.GetScalar(row))->ToString();
      return arrow::is_numeric(array.type_id()) || array.type_id() == Type::BOOL ? Kind::Json : Kind::Text;
  }
}

// One file on its way into the table. A few bytes of it may stand for gigabytes, so what Arrow decodes at once is
// limited, and so is the sum of the cells.
struct Reading {
  std::shared_ptr<arrow::io::BufferReader> input;
  arrow::MemoryPool* pool;
  int64_t bytes_left;
  Table& table;

  arrow::ipc::IpcReadOptions ipc_options() const {
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = pool;
    return options;
  }
};

// Adds batches to the table, looking only at the columns that it wants.
class BatchReader {
 public:
  BatchReader(const arrow::Schema& schema, const Reading& reading)
      : table_(reading.table), bytes_left_(reading.bytes_left), positions_(table_.declare(schema.field_names(), 1)) {
    for (std::optional<Table::Position>& position : positions_) {
      if (!position) continue;
      const arrow::Field& field = *schema.field(static_cast<int>(position->index));
      position->index = std::ranges::find(names_, field.name()) - names_.begin();
      if (position->index == names_.size()) names_.push_back(field.name());
    }
  }

  bool wants(const std::string& name) const { return std::ranges::count(names_, name) > 0; }

  void read(arrow::RecordBatchReader& batches) {
    if (names_.empty()) return;
    while (const auto batch = value_of(batches.Next())) {
      check(batch->Validate());
      arrow::ArrayVector columns;
      for (const std::string& name : names_) {
        columns.push_back(batch->GetColumnByName(name));
        check(columns.back()->ValidateFull());
      }
      for (int64_t row = 0; row < batch->num_rows(); ++row) add_row(columns, row);
    }
  }

 private:
  void add_row(const arrow::ArrayVector& columns, int64_t row) {
    std::vector<std::string> texts(columns.size());
    std::vector<Cell> cells;
    ++rows_;
    for (size_t i = 0; i < columns.size(); ++i) {
      const Kind kind = append_cell(*columns[i], row, texts[i]);
      if (unicode::valid_bytes(texts[i]) < texts[i].size()) {
        throw InputError("{}: '{}' holds bytes that are not UTF-8. Store it as text.",
                         table_.where_in_current_file(rows_), names_[i]);
      }
      cells.push_back({kind, texts[i]});
      bytes_left_ -= std::ssize(texts[i]);
    }
    bytes_left_ -= kBytesPerCell * std::ssize(positions_);
    if (bytes_left_ < 0) throw std::bad_alloc();
    table_.add_row(positions_, cells, rows_);
  }

  static constexpr int64_t kBytesPerCell = 16;  // in the table, beside its text

  Table& table_;
  int64_t bytes_left_;
  Table::Positions positions_;  // into names_
  std::vector<std::string> names_;
  int64_t rows_ = 0;
};

void collect_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const auto& child : field.children) collect_leaves(child, leaves);
}

void read_parquet(const Reading& reading) {
  const auto file = value_of(parquet::arrow::OpenFile(reading.input, reading.pool));
  std::shared_ptr<arrow::Schema> schema;
  check(file->GetSchema(&schema));
  BatchReader reader(*schema, reading);
  std::vector<int> leaves;
  for (const auto& field : file->manifest().schema_fields) {
    if (reader.wants(field.field->name())) collect_leaves(field, leaves);
  }
  file->set_batch_size(4096);
  for (int group = 0; group < file->num_row_groups(); ++group) {
    reader.read(*value_of(file->GetRecordBatchReader({group}, leaves)));
  }
}

void read_feather(const Reading& reading) {
  const auto file = value_of(arrow::ipc::feather::Reader::Open(reading.input, reading.ipc_options()));
  std::shared_ptr<arrow::Table> whole;
  check(file->Read(&whole));
  check(whole->Validate());
  arrow::TableBatchReader batches(whole);
  BatchReader(*whole->schema(), reading).read(batches);
}

void read_stream(const Reading& reading) {
  const auto batches = value_of(arrow::ipc::RecordBatchStreamReader::Open(reading.input, reading.ipc_options()));
  BatchReader(*batches->schema(), reading).read(*batches);
}

}  // namespace

void read_arrow_rows(std::string_view bytes, ArrowFormat format, const std::string& file, int64_t limit, Table& table) {
  table.begin_file(file, "row");
  arrow::ProxyMemoryPool counted(arrow::system_memory_pool());  // the default one reserves a gigabyte at once
  arrow::CappedMemoryPool pool(&counted, limit);
  const Reading reading{std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(bytes)), &pool, limit,
                        table};
  const auto fail = [&](const std::exception& error) {
    // Parquet's reader passes a failed allocation on as text.
    if (std::string_view(error.what()).find("Out of memory") != std::string_view::npos) refuse_expansion(file, limit);
    throw InputError("{}: cannot read it as {} ({}). Fetch or export it again.", file,
                     format == ArrowFormat::Parquet ? "Parquet" : "Arrow", error.what());
  };
  try {
    if (format == ArrowFormat::Parquet) read_parquet(reading);
    if (format == ArrowFormat::File) read_feather(reading);
    if (format == ArrowFormat::Stream) read_stream(reading);
  } catch (const std::bad_alloc&) {
    refuse_expansion(file, limit);
  } catch (const Unreadable& error) {
    fail(error);
  } catch (const parquet::ParquetException& error) {
    fail(error);
  }
}

}  // namespace finetune
