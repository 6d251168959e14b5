#include "client/formats/import/safetensors_model.h"

#include <algorithm>
#include <limits>
#include <map>

#include "client/formats/dcp_sharding.h"
#include "client/formats/input_file.h"
#include "common/status.h"
#include "common/text.h"
#include "common/tiling.h"
#include "common/validate.h"

namespace shardkeep::internal {
namespace {

// One file's share of a tensor. Outside DCP's per-rank form, that is all of it.
struct Part {
  InputFile file;
  DType dtype;
  Box box;
  int64_t offset_bytes;
  std::optional<Dims> whole_shape;

  std::string FileName() const { return Quote(file.path().filename().native()); }
};

struct Contents {
  std::vector<std::string> keys;  // In the order found.
  std::map<std::string, std::vector<Part>> parts;
  Metadata metadata;
};

absl::StatusOr<ShardPlace> PlacementOf(const HeaderTensor& tensor,
                                       const std::optional<ShardPlaces>& placements) {
  if (!placements) return ShardPlace{Dims(tensor.shape.size(), 0), tensor.shape};
  const auto found = placements->find(tensor.key);
  if (found == placements->end() || found->second.offsets.size() != tensor.shape.size()) {
    return InvalidArgument("{} has no valid saved_offsets", Quote(tensor.key));
  }
  return found->second;
}

absl::Status AddFile(const Path& path, bool per_rank, Contents& contents) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(SafetensorsHeader header, ReadSafetensorsHeader(file));
  ASSIGN_OR_RETURN(const auto placements, InFile(path, TakeShardPlaces(header.metadata)));
  for (const HeaderTensor& tensor : header.tensors) {
    ASSIGN_OR_RETURN(const ShardPlace placement, InFile(path, PlacementOf(tensor, placements)));
    std::vector<Part>& parts = contents.parts[tensor.key];
    if (parts.empty()) {
      contents.keys.push_back(tensor.key);
    } else if (!per_rank) {
      return InFile(path, InvalidArgument("duplicate key {}: it is also in {}", Quote(tensor.key),
                                          parts.front().FileName()));
    }
    parts.push_back({file, tensor.dtype, Box{placement.offsets, tensor.shape}, tensor.offset_bytes,
                     placement.whole_shape});
  }
  contents.metadata.merge(header.metadata);
  return absl::OkStatus();
}

// As recorded, or else as far as the parts reach. Empty parts may lie past the end, so they count
// only if there are no others.
absl::StatusOr<Dims> WholeShape(std::span<const Part> parts) {
  const Part& first = parts.front();
  const bool all_empty = std::ranges::all_of(parts, [](const Part& p) { return p.box.empty(); });
  Dims shape(first.box.ndim(), 0);
  for (const Part& part : parts) {
    if (part.dtype != first.dtype || part.box.ndim() != first.box.ndim() ||
        part.whole_shape != first.whole_shape) {
      return InvalidArgument("{} and {} disagree on its dtype or shape", first.FileName(),
                             part.FileName());
    }
    RETURN_IF_ERROR(ValidateBox(part.box, Dims(shape.size(), std::numeric_limits<int64_t>::max())));
    if (part.box.empty() && !all_empty) continue;
    for (size_t d = 0; d < shape.size(); ++d) {
      if (part.box.sizes[d] > 0) shape[d] = std::max(shape[d], part.box.end(d));
    }
  }
  return first.whole_shape.value_or(shape);
}

// The server would refuse these too, but could not name the files.
absl::Status ValidateTiling(const Dims& shape, std::span<const Part> parts) {
  std::vector<const Box*> boxes;
  for (const Part& part : parts) {
    RETURN_IF_ERROR(ValidateBox(part.box, shape));
    boxes.push_back(&part.box);
  }
  if (Box::Whole(shape).empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::optional<TilingFault> fault, FindTilingFault(shape, boxes));
  if (!fault) return absl::OkStatus();
  if (!fault->overlap) {
    return InvalidArgument("the shards leave a gap at {}; is a rank's file missing?",
                           fault->region.ToString());
  }
  return InvalidArgument("{} and {} overlap at {}; is one left from an earlier save?",
                         parts[fault->overlap->first].FileName(),
                         parts[fault->overlap->second].FileName(), fault->region.ToString());
}

absl::StatusOr<SaveEntry> Assemble(const std::string& key, std::vector<Part> parts) {
  SaveEntry tensor;
  tensor.entry.key = key;
  tensor.entry.dtype = parts.front().dtype;
  ASSIGN_OR_RETURN(tensor.entry.shape, WholeShape(parts));
  RETURN_IF_ERROR(TensorBytes(tensor.entry.shape, ElementBytes(tensor.entry.dtype)).status());

  std::erase_if(parts, [](const Part& part) { return part.box.empty(); });
  std::ranges::sort(parts, TileOrder, &Part::box);
  RETURN_IF_ERROR(ValidateTiling(tensor.entry.shape, parts));
  for (const Part& part : parts) {
    tensor.shards.push_back(part.file.Shard(part.box, part.dtype, part.offset_bytes));
  }
  return tensor;
}

// safetensors.torch.save_model writes one tensor of each tied group, and records every other as
// metadata that maps its key to the written one's.
void RestoreTies(Contents& contents, SafetensorsModel& source) {
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < contents.keys.size(); ++i) index_of[contents.keys[i]] = i;
  std::vector<std::string> restored;
  for (const auto& [key, written] : contents.metadata) {
    if (key == "format" || index_of.contains(key) || !index_of.contains(written)) continue;
    SaveEntry tied = source.tensors[index_of[written]];
    tied.entry.key = key;
    tied.entry.tied_to = written;
    source.tensors.push_back(std::move(tied));
    restored.push_back(key);
  }
  for (const std::string& key : restored) contents.metadata.erase(key);
  if (!restored.empty()) {
    source.notes.push_back("restored tied keys from the metadata: " + QuoteSome(restored));
  }
}

bool ShapesAreGuessed(const Contents& contents) {
  return std::ranges::any_of(contents.parts,
                             [](const auto& item) { return !item.second.front().whole_shape; });
}

}  // namespace

absl::StatusOr<SafetensorsModel> ReadSafetensorsModel(const Model& model) {
  CHECK(!IsLeftToPython(model.packing));
  const bool per_rank = model.packing == Packing::kRankSafetensors;
  SafetensorsModel source;
  Contents contents;
  for (const Path& path : model.weight_files) RETURN_IF_ERROR(AddFile(path, per_rank, contents));
  std::map<std::string, Path> file_of;
  for (const auto& [key, parts] : contents.parts) file_of[key] = parts.front().file.path();
  RETURN_IF_ERROR(CheckAgainstIndex(model, file_of, source.notes));
  if (per_rank && ShapesAreGuessed(contents)) {
    source.notes.push_back(fmt::format(
        "DCP's per-rank files record neither whole shapes nor the number of ranks, so check that "
        "{} was the last rank's file",
        Quote(model.weight_files.back().filename().native())));
  }

  for (const std::string& key : contents.keys) {
    absl::StatusOr<SaveEntry> tensor = Assemble(key, std::move(contents.parts[key]));
    if (!tensor.ok()) return InFile(model.path, Annotate(tensor.status(), Quote(key)));
    RETURN_IF_ERROR(InFile(file_of[key], ValidateEntry(tensor->entry)));
    source.tensors.push_back(*std::move(tensor));
  }
  RestoreTies(contents, source);
  source.metadata = std::move(contents.metadata);
  return source;
}

}  // namespace shardkeep::internal
