#pragma once

#include <map>
#include <mutex>
#include <semaphore>

#include "base/resources.h"
#include "config/config.h"
#include "data/picture_tokens.h"
#include "picture/processor.h"

namespace finetune {

// A picture that has been decoded once, and so is known to be sound. Its pixels are not kept.
struct KnownPicture {
  std::string digest;  // of the file's bytes
  std::string name;    // as the row gives it, or a few words for a picture inside the row
  std::string path;    // empty for a request's picture, which has `bytes`
  std::string bytes;
  PictureSize size;

  ViewKey first_key() const;     // the later views' keys count on from this one
  int64_t cached_bytes() const;  // of the copy in the cache, for a picture that was inside a data file
  // A file that has changed since is an InputError.
  Picture decode() const;
};

using Pictures = std::vector<std::shared_ptr<const KnownPicture>>;

// The pictures of all the rows that have been tokenised for one model, by which the keys in those rows' ids are
// resolved. Safe to use from many threads at once.
class PictureSet {
 public:
  PictureSet() = default;  // of a model that cannot see
  // `folder` has the processor's files. A model that has no tower, or no usable processor, fails at its first picture.
  PictureSet(const fs::path& folder, bool has_tower, const PreprocessingConfig& settings);

  // From now on a picture must be a data URL, never touches the disk, and is known only while a caller holds it.
  void take_only_requests() { of_requests_ = true; }
  bool takes_only_requests() const { return of_requests_; }
  // From now on, any picture is an InputError with this message.
  void refuse_pictures(std::string reason);

  bool sees() const { return processor_ != nullptr; }
  const std::string& blindness() const { return blindness_; }  // why not
  const PictureProcessor& processor() const;
  int64_t cache_size() const { return cache_size_; }

  // `source` is a path relative to `folder`, a data URL, a reference from picture_cache, or an object that holds one of
  // those. A failure is an InputError that names the picture; the caller adds the row.
  std::shared_ptr<const KnownPicture> add(const OrderedJson& source, const fs::path& folder);

  // The picture that a view belongs to.
  std::shared_ptr<const KnownPicture> find(ViewKey key) const;
  // The pictures in these ids, each once, in order.
  Pictures among(std::span<const int32_t> ids) const;
  Pictures all() const;

  // For the cache of tokens. `restore` is false, and adds nothing, if a picture's file has changed.
  static Json describe(const Pictures& pictures);
  bool restore(const Json& described);

 private:
  std::shared_ptr<const KnownPicture> add_file(std::string name, const fs::path& path);
  std::shared_ptr<const KnownPicture> add_checked(KnownPicture picture, std::string_view bytes);
  std::shared_ptr<const KnownPicture> remember(KnownPicture picture);

  std::unique_ptr<const PictureProcessor> processor_;
  std::string blindness_ = "this model cannot see pictures. docs/vision.md lists the models that can.";
  int64_t cache_size_ = 0;
  bool of_requests_ = false;
  std::counting_semaphore<> decoders_{usable_cores()};  // a small file may hold a large picture

  mutable std::mutex mutex_;                                     // guards the two maps
  std::map<ViewKey, std::weak_ptr<const KnownPicture>> by_key_;  // of the first view
  std::map<std::string, std::shared_ptr<const KnownPicture>> by_path_;
};

// Whether the text surely stands for a picture, by its extension or its scheme.
bool names_picture(std::string_view text);
// Whether the bytes start as a PNG, JPEG or WebP file does.
bool starts_like_picture(std::string_view bytes);

}  // namespace finetune
