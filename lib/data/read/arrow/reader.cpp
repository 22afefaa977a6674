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
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>

#include <atomic>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/unicode.h"
#include "data/lists.h"
#include "data/picture_cache.h"
#include "data/pictures.h"
#include "data/read/json_scanner.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

using arrow::Array;
using arrow::Type;
using Kind = Cell::Kind;

// Arrow's reason for not reading a file.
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

// Appends text unchanged, and any other value as the JSON reader would give it.
Kind append_cell(const Array& array, int64_t row, std::string& out);

void append_json(const Array& array, int64_t row, std::string& out) {
  std::string text;
  const Kind kind = append_cell(array, row, text);
  if (kind == Kind::Text) return append_json_string(out, text);
  out += kind == Kind::Missing ? "null" : text;
}

template <typename Strings>
Kind append_text(const Array& array, int64_t row, std::string& out) {
  out += as<Strings>(array).GetView(row);
  return Kind::Text;
}

// Bytes that are no text are taken for a picture, which goes to the cache so that the table stays small.
template <typename Strings>
Kind append_binary(const Array& array, int64_t row, std::string& out) {
  const std::string_view bytes = as<Strings>(array).GetView(row);
  if (unicode::valid_bytes(bytes) == bytes.size() && !starts_like_picture(bytes))
    return append_text<Strings>(array, row, out);
  out += picture_cache::store_picture(bytes);
  return Kind::Text;
}

template <typename Integers>
Kind append_integer(const Array& array, int64_t row, std::string& out) {
  out += std::to_string(as<Integers>(array).Value(row));
  return Kind::Json;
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
      return append_text<arrow::BinaryArray>(array, row, out);
    case Type::BINARY:
      return append_binary<arrow::BinaryArray>(array, row, out);
    case Type::LARGE_STRING:
      return append_text<arrow::LargeBinaryArray>(array, row, out);
    case Type::LARGE_BINARY:
      return append_binary<arrow::LargeBinaryArray>(array, row, out);
    case Type::STRING_VIEW:
      return append_text<arrow::BinaryViewArray>(array, row, out);
    case Type::BINARY_VIEW:
      return append_binary<arrow::BinaryViewArray>(array, row, out);
    case Type::INT32:  // token ids, which are too many to go through a Scalar
      return append_integer<arrow::Int32Array>(array, row, out);
    case Type::INT64:
      return append_integer<arrow::Int64Array>(array, row, out);
    case Type::INT8:  // attention masks
      return append_integer<arrow::Int8Array>(array, row, out);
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

// Parquet's reader reports a failed allocation only as text, so the pool records the failure itself.
class LimitedPool : public arrow::CappedMemoryPool {
 public:
  using CappedMemoryPool::CappedMemoryPool;

  arrow::Status Allocate(int64_t size, int64_t alignment, uint8_t** out) override {
    return recorded(CappedMemoryPool::Allocate(size, alignment, out));
  }
  arrow::Status Reallocate(int64_t old_size, int64_t new_size, int64_t alignment, uint8_t** ptr) override {
    return recorded(CappedMemoryPool::Reallocate(old_size, new_size, alignment, ptr));
  }

  std::atomic<bool> exhausted = false;

 private:
  arrow::Status recorded(arrow::Status status) {
    if (status.IsOutOfMemory()) exhausted = true;
    return status;
  }
};

// Adds one file's rows to the table, decoding only the requested columns. A few bytes may decompress to gigabytes, so
// the pool limits what Arrow decodes at once, and `bytes_left` limits the sum of the cells.
class ArrowReader {
 public:
  ArrowReader(Table& table, int64_t bytes_left, std::function<void()> after_batch)
      : table_(table), bytes_left_(bytes_left), after_batch_(std::move(after_batch)) {}

  void read(std::string_view bytes, ArrowFormat format, arrow::MemoryPool& pool) {
    const auto input = std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(bytes));
    if (format == ArrowFormat::Parquet) return read_parquet(*value_of(parquet::arrow::OpenFile(input, &pool)));
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = &pool;
    std::shared_ptr<arrow::RecordBatchReader> batches;
    if (format == ArrowFormat::Stream) {
      batches = value_of(arrow::ipc::RecordBatchStreamReader::Open(input, options));
    } else {
      std::shared_ptr<arrow::Table> whole;
      check(value_of(arrow::ipc::feather::Reader::Open(input, options))->Read(&whole));
      check(whole->Validate());
      batches = std::make_shared<arrow::TableBatchReader>(whole);
    }
    declare(*batches->schema());
    read_batches(*batches);
  }

 private:
  static constexpr int64_t kBytesPerCell = 16;  // in the table, beside its text
  static constexpr int64_t kBytesPerBatch = 16 << 20;

  static void collect_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
    if (field.is_leaf()) leaves.push_back(field.column_index);
    for (const auto& child : field.children) collect_leaves(child, leaves);
  }

  void read_parquet(parquet::arrow::FileReader& file) {
    std::shared_ptr<arrow::Schema> schema;
    check(file.GetSchema(&schema));
    declare(*schema);
    std::vector<int> leaves;
    for (const auto& field : file.manifest().schema_fields) {
      if (std::ranges::count(names_, field.field->name()) > 0) collect_leaves(field, leaves);
    }
    for (int group = 0; group < file.num_row_groups(); ++group) {
      const auto sizes = file.parquet_reader()->metadata()->RowGroup(group);
      const int64_t row_bytes = sizes->total_byte_size() / std::max<int64_t>(sizes->num_rows(), 1);
      file.set_batch_size(std::clamp<int64_t>(kBytesPerBatch / std::max<int64_t>(row_bytes, 1), 1, 4096));
      read_batches(*value_of(file.GetRecordBatchReader({group}, leaves)));
    }
  }

  void declare(const arrow::Schema& schema) {
    positions_ = table_.declare(schema.field_names(), 1);
    for (size_t column = 0; column < positions_.size(); ++column) {
      std::optional<Table::Position>& position = positions_[column];
      if (!position) continue;
      const std::string& name = schema.field(static_cast<int>(position->index))->name();
      position->index = std::ranges::find(names_, name) - names_.begin();
      if (position->index == names_.size()) names_.push_back(name);
      takes_pictures_.resize(names_.size());
      if (!table_.columns()[column].text_only) takes_pictures_[position->index] = true;
    }
  }

  void read_batches(arrow::RecordBatchReader& batches) {
    if (names_.empty()) return;
    while (const auto batch = value_of(batches.Next())) {
      check(batch->Validate());
      const auto columns = transformed(names_, [&](const std::string& name) { return batch->GetColumnByName(name); });
      for (const auto& column : columns) check(column->ValidateFull());
      for (int64_t row = 0; row < batch->num_rows(); ++row) add_row(columns, row);
      if (after_batch_) after_batch_();
    }
  }

  void add_row(const arrow::ArrayVector& columns, int64_t row) {
    std::vector<std::string> texts(columns.size());
    std::vector<Cell> cells;
    ++rows_;
    for (size_t i = 0; i < columns.size(); ++i) {
      const Kind kind = append_cell(*columns[i], row, texts[i]);
      const bool stray_picture = !takes_pictures_[i] && texts[i].find(picture_cache::kReference) != std::string::npos;
      if (stray_picture || unicode::valid_bytes(texts[i]) < texts[i].size()) {
        throw InputError(
            "{}: '{}' holds bytes that are not UTF-8. Store it as text, or if it is a picture, name the column in "
            "prompt.image_columns.",
            table_.where_in_current_file(rows_), names_[i]);
      }
      cells.push_back({kind, texts[i]});
      bytes_left_ -= std::ssize(texts[i]);
    }
    bytes_left_ -= kBytesPerCell * std::ssize(positions_);
    if (bytes_left_ < 0) throw std::bad_alloc();
    table_.add_row(positions_, cells, rows_);
  }

  Table& table_;
  int64_t bytes_left_;
  std::function<void()> after_batch_;
  std::vector<std::string> names_;    // the file's columns that are read
  std::vector<bool> takes_pictures_;  // by name
  Table::Positions positions_;        // into names_
  int64_t rows_ = 0;
};

}  // namespace

void read_arrow_rows(std::string_view bytes, ArrowFormat format, const std::string& file, int64_t limit, Table& table,
                     const std::function<void()>& after_batch) {
  table.begin_file(file, "row");
  arrow::ProxyMemoryPool counted(arrow::system_memory_pool());  // the default one reserves a gigabyte at once
  LimitedPool pool(&counted, limit);
  const auto fail = [&](const std::exception& error) {
    if (pool.exhausted) refuse_too_large(file, limit);
    throw InputError("{}: cannot read it as {} ({}). Fetch or export it again.", file,
                     format == ArrowFormat::Parquet ? "Parquet" : "Arrow", error.what());
  };
  try {
    ArrowReader(table, limit, after_batch).read(bytes, format, pool);
    arrow::system_memory_pool()->ReleaseUnused();  // or malloc keeps the last batches' memory for the whole run
  } catch (const std::bad_alloc&) {
    refuse_too_large(file, limit);
  } catch (const Unreadable& error) {
    fail(error);
  } catch (const parquet::ParquetException& error) {
    fail(error);
  }
}

}  // namespace finetune
