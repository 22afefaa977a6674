#include "report/tensorboard.h"

#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <ctime>

#include "report/scalars.h"

// A file is a series of TFRecords, each an Event message in Protocol Buffers' wire format.
namespace finetune {
namespace {

constexpr const char* kFilePrefix = "events.out.tfevents.";

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <typename T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(unsigned number, WireType type, const std::string& content) {
  return varint((number << 3U) | type) + (type == kBytes ? varint(content.size()) : "") + content;
}

// CRC-32C, rotated and offset as TFRecords have it.
std::string checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
  }
  return raw<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string record(double time, const std::string& fields) {
  const std::string event = field(1, kFixed64, raw(time)) + fields;
  const std::string length = raw<uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

std::string record_of(const Json& event) {
  std::string summary;
  for (const auto& [name, value] : scalars_of(event))
    summary += field(1, kBytes, field(1, kBytes, name) + field(2, kFixed32, raw(static_cast<float>(value))));
  return record(event.value("time", 0.0),
                field(2, kVarint, varint(event["update"].get<uint64_t>())) + field(5, kBytes, summary));
}

fs::path fresh_file(const fs::path& folder) {
  make_directories(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(kFilePrefix)) fs::remove(entry.path());
  }
  return folder / fmt::format("{}{}.{}", kFilePrefix, std::time(nullptr), getpid());
}

}  // namespace

TensorBoardLog::TensorBoardLog(const fs::path& folder, const std::vector<Json>& events) : file_(fresh_file(folder)) {
  std::string records = record(static_cast<double>(std::time(nullptr)), field(3, kBytes, "brain.Event:2"));
  for (const Json& event : events) records += record_of(event);
  file_.append(records);
}

void TensorBoardLog::add(const Json& event) { file_.append(record_of(event)); }

}  // namespace finetune
