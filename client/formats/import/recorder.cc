#include "client/formats/import/recorder.h"

#include <algorithm>
#include <map>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {

// A shard that lies in a file just as an export would write it.
struct Recorder::Found {
  InputFile::Place place;
  const Entry* entry;
  const Box* box;

  int64_t bytes() const { return box->elements() * ElementBytes(entry->dtype); }
};

Recorder::Recorder(const Survey& survey) : folder_(survey.folder) {
  original_.empty_folders = survey.empty_folders;
  for (const auto& [name, file] : survey.attachments) {
    if (file.is_executable()) original_.executables.push_back(name);
  }
}

absl::Status Recorder::AddModel(const Model& model, const std::string& prefix,
                                std::span<const SaveEntry> entries) {
  std::map<Path, std::vector<Found>> found;
  for (const auto& [entry, shards] : entries) {
    if (!entry.tied_to.empty()) continue;
    for (const SaveShard& shard : shards) {
      if (shard.box.empty()) continue;
      if (const std::optional<InputFile::Place> place = InputFile::PlaceOf(shard)) {
        found[place->file.path()].push_back({*place, &entry, &shard.box});
      }
    }
  }

  OriginalModel recorded{model.packing, model.subfolder, prefix, {}};
  for (const std::vector<Path>* paths : {&model.weight_files, &model.index_files}) {
    for (const Path& path : *paths) {
      std::vector<Found> shards = std::move(found[path]);
      // The version that the shards are read from, so that the file cannot be a blend of two.
      ASSIGN_OR_RETURN(const InputFile file,
                       shards.empty() ? InputFile::Open(path) : shards.front().place.file);
      const Path name = path.lexically_relative(folder_ / model.subfolder);
      recorded.files.push_back(AddFile(name, file, std::move(shards)));
    }
  }
  original_.models.push_back(std::move(recorded));
  return absl::OkStatus();
}

OriginalFile Recorder::AddFile(std::string name, const InputFile& file, std::vector<Found> found) {
  // Views of one storage overlap. Of those that start together, the longest leaves the least over.
  std::ranges::stable_sort(
      found, {}, [](const Found& it) { return std::pair(it.place.offset_bytes, -it.bytes()); });
  OriginalFile recorded{std::move(name), {}};
  int64_t done_bytes = 0;
  const auto skip_to = [&](int64_t offset_bytes) -> Stretch& {
    const int64_t bytes = offset_bytes - done_bytes;
    if (bytes > 0) gaps_.push_back({file, done_bytes, rest_bytes() + bytes});
    return recorded.stretches.emplace_back(Stretch{bytes});
  };
  for (const Found& shard : found) {
    if (shard.place.offset_bytes < done_bytes) continue;
    Stretch& stretch = skip_to(shard.place.offset_bytes);
    stretch.key = shard.entry->key;
    stretch.box = *shard.box;
    done_bytes = shard.place.offset_bytes + shard.bytes();
  }
  if (done_bytes < file.size_bytes()) skip_to(file.size_bytes());
  file_bytes_ += file.size_bytes();
  return recorded;
}

SaveEntry Recorder::Rest() const {
  auto fetch = [gaps = gaps_](const Box& region, MutableBytes bytes) {
    int64_t at = region.offsets[0];
    auto gap = std::ranges::upper_bound(gaps, at, {}, &Gap::rest_end_bytes);
    for (; !bytes.empty(); ++gap) {
      const int64_t begin = gap == gaps.begin() ? 0 : std::prev(gap)->rest_end_bytes;
      const int64_t count = std::min(gap->rest_end_bytes - at, std::ssize(bytes));
      RETURN_IF_ERROR(gap->file.Read(gap->file_offset_bytes + at - begin, bytes.first(count)));
      bytes = bytes.subspan(count);
      at += count;
    }
    return absl::OkStatus();
  };
  const Dims shape = {rest_bytes()};
  return {{.key = kRestFile, .kind = EntryKind::kFile, .shape = shape},
          {{.box = Box::Whole(shape), .fetch = std::move(fetch)}}};
}

std::optional<std::string> Recorder::WasteNote() const {
  if (rest_bytes() < std::max(64 * kMiB, file_bytes_ / 10)) return std::nullopt;
  return fmt::format(
      "{} of the weights' files is compressed, repeated or otherwise not plain tensors, and is "
      "stored as well, so that the files can be given back",
      HumanBytes(rest_bytes()));
}

}  // namespace shardkeep::internal
