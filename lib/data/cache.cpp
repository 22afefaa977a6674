#include "data/cache.h"

#include <zlib.h>

#include <cstring>

#include "base/sha256.h"
#include "base/strings.h"

namespace finetune {
namespace {

// Structured bindings name every field, so a new setting does not compile until it is in the key.
class Key {
 public:
  template <typename... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }
  std::string finish() { return hash_.finish(); }

 private:
  template <typename T>
  void add_one(const T& value) {
    if constexpr (std::is_enum_v<T>) {
      add(static_cast<int>(value));
    } else {
      const std::string text = fmt::format("{}", value);
      hash_.add(fmt::format("{}:", text.size())).add(text);
    }
  }
  template <typename T>
  void add_one(const std::optional<T>& value) {
    add(value.has_value());
    if (value) add(*value);
  }
  void add_one(const FeatureConfig& feature) {
    const auto& [name, column, max_length, lowercase, strategy, fill_value, category] = feature;
    add(name, column, max_length, lowercase, strategy, fill_value, category);
  }
  void add_one(const ChatConfig& chat) {
    const auto& [column, completion_column, file, text, from, kwargs, keep_reasoning, system, user, assistant] = chat;
    add(column, completion_column, file, text, from, kwargs, keep_reasoning, system, user, assistant);
  }
  void add_one(const PromptConfig& prompt) {
    const auto& [text, task, no_input_template, chat, document_column, image_columns] = prompt;
    add(text, task, no_input_template, chat, document_column, (image_columns ? Json(*image_columns) : Json()).dump());
  }
  void add_one(const PreprocessingConfig& preprocessing) {
    const auto& [max_length, sample_ratio, sample_size, split, encoding, ignore_unread, similar_labels, turns_as_text,
                 drop_long, image_kwargs, image_cache_size] = preprocessing;
    const auto& [type, shares, column, seed, whole_documents] = split;  // cache_key adds the effective seed
    add(max_length, sample_ratio, sample_size, encoding, ignore_unread, turns_as_text, drop_long, image_kwargs);
    add(type, shares[0], shares[1], shares[2], column, whole_documents);
  }

  Sha256 hash_;
};

std::string content_hash(const fs::path& path) {
  constexpr size_t kBlock = 16 << 20;
  const MappedFile file(path);
  Sha256 hash;
  for (size_t start = 0; start < file.bytes().size(); start += kBlock) {
    const std::string_view block = file.bytes().substr(start, kBlock);
    hash.add(block);
    MappedFile::release(block);
  }
  return hash.finish();
}

// The file, in this machine's byte order: a Header; each split's ends, row hashes, ids, labels, tags and origins, and
// then their texts and names, which keeps every array aligned; the provenance and the pictures, as JSON, and a zero;
// the notices, each a level digit, a message and a zero; and a CRC-32 of all before it.
struct Header {
  static constexpr int64_t kVersion = 6;

  int64_t version = kVersion;
  std::array<uint64_t, 3> rows{};
  std::array<uint64_t, 3> tokens{};
  std::array<uint64_t, 3> tags{};
  std::array<uint64_t, 3> origins{};
  std::array<uint64_t, 3> texts{};
  std::array<uint64_t, 3> names{};
};

constexpr std::array kParts = {&Splits::training, &Splits::validation, &Splits::test};

uint32_t checksum(const std::vector<std::string_view>& parts) {
  uLong sum = 0;
  for (const std::string_view part : parts) {
    if (!part.empty()) sum = crc32_z(sum, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  return sum;
}

template <typename T>
std::span<const T> take(std::string_view& bytes, size_t count) {
  if (count > bytes.size() / sizeof(T)) throw InputError("it ends early");
  const std::span values(reinterpret_cast<const T*>(bytes.data()), count);
  bytes.remove_prefix(values.size_bytes());
  return values;
}

struct MappedEntry {
  Splits splits;
  Json pictures;
  std::string_view notices;
};

MappedEntry map_entry(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::string_view bytes = file->bytes();
  uint32_t sum = 0;
  if (bytes.size() < sizeof(sum)) throw InputError("it ends early");
  bytes.remove_suffix(sizeof(sum));
  std::memcpy(&sum, bytes.data() + bytes.size(), sizeof(sum));
  if (sum != checksum({bytes})) throw InputError("its checksum is wrong");
  const Header header = take<Header>(bytes, 1)[0];
  if (header.version != Header::kVersion) throw InputError("another version wrote it");
  Splits splits;
  std::array<Examples::Arrays, 3> arrays;
  for (size_t part = 0; part < kParts.size(); ++part) {
    const size_t tokens = header.tokens.at(part);
    arrays.at(part) = {take<int64_t>(bytes, header.rows.at(part)),
                       take<uint64_t>(bytes, header.rows.at(part)),
                       take<int32_t>(bytes, tokens),
                       take<int32_t>(bytes, tokens),
                       take<Examples::StoredTag>(bytes, header.tags.at(part)),
                       take<Examples::StoredOrigin>(bytes, header.origins.at(part))};
  }
  for (size_t part = 0; part < kParts.size(); ++part) {
    arrays.at(part).texts = take<char>(bytes, header.texts.at(part));
    arrays.at(part).names = take<char>(bytes, header.names.at(part));
    splits.*kParts.at(part) = {arrays.at(part), file};
  }
  const size_t end = bytes.find('\0');
  const Json provenance = parse_json(bytes.substr(0, end), "its provenance");
  splits.provenance = {provenance[0], provenance[1], provenance[2], provenance[3]};
  MappedFile::release(file->bytes());
  return {splits, provenance[4], bytes.substr(end + 1)};
}

void report_unwritable(const Error& error) {
  log::note("The tokenised data is not cached; FINETUNE_CACHE can name another folder. {}", error.what());
}

}  // namespace

std::string cache_key(const Recipe& recipe, const std::vector<Source>& sources) {
  Key key;
  // Another build may read or tokenise differently, so each build has its own entries.
  const fs::path program = "/proc/self/exe";
  std::error_code ignored;
  key.add(fs::file_size(program, ignored), fs::last_write_time(program, ignored).time_since_epoch().count());
  const Config& config = recipe.config();
  key.add(recipe.fingerprint(), config.input_feature, config.output_feature, config.prompt, config.preprocessing,
          config.split_seed(), config.parent_template());
  key.add(recipe.pictures().sees() ? recipe.pictures().processor().fingerprint() : "-");
  const TrainerConfig& trainer = config.trainer;
  key.add(trainer.type, trainer.preference.rejected_column, trainer.preference.label_column,
          trainer.preference.margin_column);
  if (trainer.samples_answers()) key.add(config.generation.max_new_tokens);  // it limits the prompts' length
  for (const Source& source : sources)
    key.add(source.name, source.given, source.named, source.document, source.slice.text, source.entry,
            content_hash(source.path));
  return key.finish();
}

CacheEntry::CacheEntry(const fs::path& folder, const std::string& key, int64_t limit)
    : path_(folder / (key + ".tokens")), limit_(limit) {
  try {
    make_private_directory(folder);  // anyone with the tokenizer could read the rows
    make_directories(folder / "locks");
    // A lock file can never be removed safely, so keys share a fixed number of them.
    const fs::path lock = folder / "locks" / key.substr(0, 2);
    lock_ = FileLock::try_acquire(lock);
    if (lock_) return;
    log::info("Waiting for another process that is tokenising data, and holds {}", lock.string());
    lock_ = FileLock::acquire(lock);
  } catch (const MachineError& error) {
    report_unwritable(error);
  }
}

std::optional<Splits> CacheEntry::load(Notices& notices, PictureSet& pictures) const {
  std::error_code ignored;
  if (!fs::exists(path_, ignored)) return std::nullopt;
  try {
    const auto [splits, stored_pictures, stored_notices] = map_entry(path_);
    if (!pictures.restore(stored_pictures)) return std::nullopt;
    fs::last_write_time(path_, fs::file_time_type::clock::now(), ignored);
    for (const std::string& notice : split(stored_notices, '\0')) {
      if (!notice.empty()) notices.add(static_cast<log::Level>(notice[0] - '0'), notice.substr(1));
    }
    return splits;
  } catch (const InputError& error) {
    log::note("Tokenising again, since the cached {} is damaged: {}.", path_.string(), error.what());
    return std::nullopt;
  }
}

Splits CacheEntry::store(const Splits& splits, const Notices& notices, const Pictures& pictures) const {
  if (!lock_) return splits;
  Header header;
  std::vector<std::string_view> parts = {bytes_of<Header>({&header, 1})};
  for (size_t part = 0; part < kParts.size(); ++part) {
    const auto& [ends, row_hashes, input_ids, labels, tags, origins, texts, names] = (splits.*kParts.at(part)).arrays();
    header.rows.at(part) = ends.size();
    header.tokens.at(part) = input_ids.size();
    header.tags.at(part) = tags.size();
    header.origins.at(part) = origins.size();
    header.texts.at(part) = texts.size();
    header.names.at(part) = names.size();
    parts.insert(parts.end(), {bytes_of(ends), bytes_of(row_hashes), bytes_of(input_ids), bytes_of(labels),
                               bytes_of(tags), bytes_of(origins)});
  }
  for (const auto part : kParts)
    parts.insert(parts.end(), {bytes_of((splits.*part).arrays().texts), bytes_of((splits.*part).arrays().names)});
  const auto& [rows, recipe, split, drawn] = splits.provenance;
  std::string text = dump_json(OrderedJson::array({rows, recipe, split, drawn, PictureSet::describe(pictures)})) + '\0';
  for (const auto& [level, message] : notices.entries())
    text += fmt::format("{}{}{}", static_cast<int>(level), printable(message), '\0');
  parts.emplace_back(text);
  const uint32_t sum = checksum(parts);
  parts.push_back(bytes_of<uint32_t>({&sum, 1}));

  int64_t bytes = 0;
  for (const std::string_view part : parts) bytes += std::ssize(part);
  try {
    evict_for(bytes);
    write_file_parts(path_, parts);
    return map_entry(path_).splits;
  } catch (const Error& error) {
    report_unwritable(error);
    return splits;
  }
}

// Removes old entries, and files left by killed writers, until `bytes` more fit. A run that has mapped an entry can
// still read it afterwards.
void CacheEntry::evict_for(int64_t bytes) const {
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator entry(path_.parent_path(), error), end; !error && entry != end; entry.increment(error)) {
    std::error_code gone;
    const fs::path extension = entry->path().extension();
    if (extension == ".tokens" || extension == ".partial") entries.emplace_back(entry->last_write_time(gone), *entry);
  }
  std::ranges::sort(entries, std::greater());
  for (const auto& [time, path] : entries) {
    const uintmax_t size = fs::file_size(path, error);
    bytes += error ? 0 : static_cast<int64_t>(size);
    if (bytes > limit_) fs::remove(path, error);
  }
}

}  // namespace finetune
