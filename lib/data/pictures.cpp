#include "data/pictures.h"

#include <set>

#include "base/base64.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "data/lists.h"
#include "data/picture_cache.h"
#include "data/read/table.h"

namespace finetune {
namespace {

constexpr size_t kMostPictureMiB = 512;
constexpr const char* kEmbeddedName = "a picture inside the row";

// The datasets library writes {"bytes", "path"}, and OpenAI {"image_url": {"url"}}.
std::string source_text(const OrderedJson& source) {
  if (source.is_string() && !trim(source.get_ref<const std::string&>()).empty())
    return std::string(trim(source.get_ref<const std::string&>()));
  for (const char* key : {"bytes", "image", "image_url", "url", "path"}) {
    if (source.contains(key) && !source[key].is_null()) return source_text(source[key]);
  }
  throw InputError("{} names no picture. Give a path or a data URL.", excerpt(dump_json(source)));
}

std::string bytes_of_data_url(std::string_view url) {
  constexpr std::string_view kEncoding = ";base64,";
  const size_t at = url.find(kEncoding);
  if (auto bytes = at == std::string_view::npos ? std::nullopt : from_base64(url.substr(at + kEncoding.size())))
    return *std::move(bytes);
  throw InputError("a picture's data URL is not whole Base64. Write it as data:image/png;base64,...");
}

// A path that was written on Windows has backslashes.
fs::path locate_picture(const std::string& name, const fs::path& folder) {
  std::string path = name.starts_with("file://") ? name.substr(7) : name;
  if (path.find("://") != std::string::npos) {
    throw InputError(
        "the picture {} is an address, and no address in a row is fetched. Download it, and give its path.",
        excerpt(name));
  }
  std::error_code unknown;
  if (!fs::exists(folder / path, unknown)) std::ranges::replace(path, '\\', '/');
  if (fs::is_regular_file(folder / path, unknown)) return fs::absolute(folder / path);
  throw InputError("the picture {} is missing: there is no file {}. Correct its path, which starts at the data file.",
                   excerpt(name), printable(utf8_prefix((folder / path).string(), 400)));
}

std::string read_picture_file(const fs::path& path) { return read_file(path, kMostPictureMiB, "a picture"); }

}  // namespace

ViewKey KnownPicture::first_key() const {
  constexpr ViewKey kRoomForViews = 1 << 20;
  return std::min<ViewKey>(std::stoull(digest.substr(0, kViewKeyBits / 4), nullptr, 16),
                           (ViewKey{1} << kViewKeyBits) - kRoomForViews);
}

int64_t KnownPicture::cached_bytes() const {
  return name == kEmbeddedName ? picture_cache::touch(path).value_or(0) : 0;
}

Picture KnownPicture::decode() const {
  if (path.empty()) return decode_picture(bytes);
  const std::string content = read_picture_file(path);
  if (sha256(content) != digest)
    throw InputError("{}: the picture has changed since its row was read. Restore it, or start again.", path);
  return decode_picture(content);
}

PictureSet::PictureSet(const fs::path& folder, bool has_tower, const PreprocessingConfig& settings)
    : cache_size_(settings.image_cache_size) {
  const std::string& overrides = settings.image_processor_kwargs;
  try {
    if (has_tower) processor_ = load_picture_processor(folder, overrides.empty() ? Json() : Json::parse(overrides));
    if (has_tower && !processor_)
      throw InputError("{} has no supported preprocessor_config.json. Copy the model's there.", folder.string());
  } catch (const InputError& error) {
    blindness_ = fmt::format("this model's pictures cannot be prepared: {}", error.what());
  }
  if (!sees() && !overrides.empty()) throw ConfigError("preprocessing.image_processor_kwargs: {}", blindness_);
}

void PictureSet::refuse_pictures(std::string reason) {
  processor_.reset();
  blindness_ = std::move(reason);
}

const PictureProcessor& PictureSet::processor() const {
  if (!sees()) throw InputError("{}", blindness_);
  return *processor_;
}

std::shared_ptr<const KnownPicture> PictureSet::add(const OrderedJson& source, const fs::path& folder) {
  processor();
  const std::string text = source_text(source);
  const bool is_data = text.starts_with("data:");
  if (of_requests_) {
    if (!is_data) throw InputError("a picture must be a data URL: the server reads no file and fetches no address.");
    const std::string bytes = bytes_of_data_url(text);
    return add_checked({.digest = sha256(bytes), .name = "the picture", .bytes = bytes}, bytes);
  }
  const auto stored =
      picture_cache::stored_picture(is_data ? picture_cache::store_picture(bytes_of_data_url(text)) : text);
  return stored ? add_file(kEmbeddedName, *stored) : add_file(text, locate_picture(text, folder));
}

std::shared_ptr<const KnownPicture> PictureSet::add_file(std::string name, const fs::path& path) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto known = by_path_.find(path); known != by_path_.end()) return known->second;
  }
  const std::string bytes = read_picture_file(path);
  return add_checked({.digest = sha256(bytes), .name = std::move(name), .path = path}, bytes);
}

std::shared_ptr<const KnownPicture> PictureSet::add_checked(KnownPicture picture, std::string_view bytes) try {
  decoders_.acquire();
  const std::shared_ptr<void> release(nullptr, [&](void*) { decoders_.release(); });
  picture.size = decode_picture(bytes).size;
  if (std::ranges::min(processor().views(picture.size), {}, &View::tokens).tokens() < 2)
    throw InputError("it would be a single token. Raise the size in preprocessing.image_processor_kwargs.");
  return remember(picture);
} catch (const InputError& error) {
  throw InputError(
      "{}: {}",
      picture.path.empty() || picture.name == kEmbeddedName ? picture.name : "the picture " + excerpt(picture.name),
      error.what());
}

std::shared_ptr<const KnownPicture> PictureSet::remember(KnownPicture picture) {
  const std::lock_guard lock(mutex_);
  if (of_requests_) std::erase_if(by_key_, [](const auto& entry) { return entry.second.expired(); });
  auto own = std::make_shared<const KnownPicture>(std::move(picture));
  std::weak_ptr<const KnownPicture>& entry = by_key_[own->first_key()];
  const std::shared_ptr<const KnownPicture> twin = entry.lock();
  if (twin && twin->digest != own->digest) throw InputError("its hash starts like another picture's. Save it again.");
  if (!twin) entry = own;
  return of_requests_ ? entry.lock() : by_path_.try_emplace(own->path, own).first->second;
}

std::shared_ptr<const KnownPicture> PictureSet::find(ViewKey key) const {
  const std::lock_guard lock(mutex_);
  const auto after = by_key_.upper_bound(key);
  std::shared_ptr<const KnownPicture> picture = after == by_key_.begin() ? nullptr : std::prev(after)->second.lock();
  ensure(picture && key - picture->first_key() < processor().views(picture->size).size(), "a row's pictures are known");
  return picture;
}

Pictures PictureSet::among(std::span<const int32_t> ids) const {
  Pictures pictures;
  std::set<const KnownPicture*> seen;
  for (const ViewTokens& view : find_views(ids)) {
    if (auto picture = find(view.key); seen.insert(picture.get()).second) pictures.push_back(std::move(picture));
  }
  return pictures;
}

Pictures PictureSet::all() const {
  const std::lock_guard lock(mutex_);
  return transformed(by_path_, [](const auto& entry) { return entry.second; });
}

Json PictureSet::describe(const Pictures& pictures) {
  return transformed(pictures, [](const std::shared_ptr<const KnownPicture>& one) {
    return Json::array({one->digest, one->name, one->path, one->size.width, one->size.height});
  });
}

bool PictureSet::restore(const Json& described) try {
  const auto pictures = transformed(described, [](const Json& one) {
    return KnownPicture{one[0], one[1], one[2], {}, {one[3], one[4]}};
  });
  parallel_for(pictures.size(), [&](size_t i) {
    const KnownPicture& picture = pictures[i];
    if (picture.name == kEmbeddedName) picture_cache::touch(picture_cache::path_of(fs::path(picture.path).filename()));
    if (sha256(read_picture_file(picture.path)) != picture.digest) throw InputError("the picture has changed");
  });
  for (const KnownPicture& picture : pictures) remember(picture);
  return true;
} catch (const InputError&) {
  return false;
}

bool names_picture(std::string_view text) {
  constexpr std::array kSigns = {".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", "data:image/", "://"};
  const std::string start = ascii_lower(text.substr(0, 4096));
  return start.find(picture_cache::kReference) != std::string::npos ||
         std::ranges::any_of(kSigns, [&](const char* sign) { return start.find(sign) != std::string::npos; });
}

bool starts_like_picture(std::string_view bytes) {
  return bytes.starts_with("\x89PNG") || bytes.starts_with("\xFF\xD8\xFF") ||
         (bytes.starts_with("RIFF") && bytes.substr(std::min<size_t>(bytes.size(), 8)).starts_with("WEBP"));
}

}  // namespace finetune
