// The members of Job that concern its pictures.
#include "base/log.h"
#include "base/strings.h"
#include "data/picture_cache.h"
#include "train/job.h"

namespace finetune {

void Job::measure_pictures() {
  const Pictures all = splits.pictures_in(*text.pictures);
  if (all.empty()) return;
  adapter.check_for_pictures();
  setup.sees_pictures = true;
  pictures = PictureLoad::of(all, text.pictures->processor(), setup);
  pictures.tower_stays = pictures.disk_bytes > picture_cache::capacity(config.preprocessing.image_cache_size);
}

void Job::report_pictures() const {
  if (pictures.count == 0) return;
  log::info("pictures: {} distinct, which take {} in the cache", pictures.count, format_bytes(pictures.disk_bytes));
  if (!pictures.tower_stays) return;
  log::warning(
      "the pictures' features exceed preprocessing.image_cache_size ({}), or half of the cache's free disk. So the "
      "vision tower stays in memory, and runs again in each epoch on the pictures that do not fit.",
      format_bytes(config.preprocessing.image_cache_size));
}

// The ranks of all machines first divide the pictures. Where machines do not share a cache, each machine's ranks then
// divide the rest; and a rank that shares a cache with nobody does what is left.
std::shared_ptr<PictureFeatures> Job::prepare_features(const WeightFiles& files, const Placement& place) const {
  if (pictures.count == 0) return nullptr;
  const World& world = place.world;
  auto features = std::make_shared<PictureFeatures>(text.pictures, setup, files, place.device, world.local_size);
  if (pictures.tower_stays) return features;

  const Pictures all = splits.pictures_in(*text.pictures);
  const Stopwatch clock;
  int64_t computed = 0;
  for (const auto& [rank, ranks] : {std::pair{world.rank, world.size}, {world.local_rank, world.local_size}, {0, 1}}) {
    const Pictures missing = features->find_missing(all);
    place.group->barrier();
    Pictures own;
    for (size_t index = rank; index < missing.size(); index += ranks) own.push_back(missing[index]);
    features->store(own);
    computed += std::ssize(own);
    place.group->barrier();
  }
  features->leave_device();
  if (place.device.is_cuda()) ops::release_gpu_memory();
  const std::vector<int64_t> counts = place.group->gather(computed);
  log::info("the vision tower ran on {} of the {} pictures, in {:.1f} s", std::reduce(counts.begin(), counts.end()),
            all.size(), clock.seconds());
  return features;
}

}  // namespace finetune
