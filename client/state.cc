#include "shardkeep/state.h"

#include <utility>

#include "common/status.h"
#include "common/strided.h"
#include "common/validate.h"

namespace shardkeep {
namespace {

SaveEntry Opaque(EntryKind kind, std::string key, std::string_view bytes) {
  SaveEntry opaque =
      SaveEntry::Tensor(std::move(key), DType::kUint8, {std::ssize(bytes)}, bytes.data());
  opaque.entry.kind = kind;
  return opaque;
}

}  // namespace

SaveEntry SaveEntry::Tensor(std::string key, DType dtype, const Dims& shape, const void* data) {
  return {{.key = std::move(key), .dtype = dtype, .shape = shape}, {{Box::Whole(shape), data}}};
}

SaveEntry SaveEntry::Value(std::string key, std::string_view bytes) {
  return Opaque(EntryKind::kValue, std::move(key), bytes);
}

SaveEntry SaveEntry::File(std::string name, std::string_view bytes) {
  return Opaque(EntryKind::kFile, std::move(name), bytes);
}

absl::Status ReadShard(const SaveShard& shard, DType dtype, const Box& region,
                       std::span<std::byte> bytes) {
  RETURN_IF_ERROR(ValidateBox(region, shard.box.sizes));
  if (std::ssize(bytes) != region.elements() * ElementBytes(dtype)) {
    return InvalidArgument("region {} does not take {} bytes", region.ToString(), bytes.size());
  }
  if (shard.fetch) return shard.fetch(region, bytes);
  Strides(shard.box.sizes, ElementBytes(dtype), shard.strides_bytes)
      .Gather(static_cast<const std::byte*>(shard.data), region, bytes.data());
  return absl::OkStatus();
}

}  // namespace shardkeep
