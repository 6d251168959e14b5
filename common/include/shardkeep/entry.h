// What a checkpoint says about one key of the flattened state.
#pragma once

#include <cstdint>
#include <string>

#include "shardkeep/box.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

enum class EntryKind : uint8_t {
  kTensor = 1,
  // Bytes that only clients interpret, such as an encoded Python value.
  kValue,
  // A file attached to the checkpoint, such as a model's configuration. Its key is its name.
  kFile,
};

// A value or a file is described as a uint8 tensor of shape {length}, and is never sharded.
struct Entry {
  // UTF-8, unique in the checkpoint.
  std::string key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kUint8;
  // The shape of the whole tensor, not of one rank's shard.
  Dims shape;
  // Where the entry sits in the caller's nested state. Opaque to the server; ranks must agree on
  // it.
  std::string nesting;
  // The key of an untied tensor that shares this one's memory, or empty. The two are stored once
  // if every rank that holds a part of either declares the tie.
  std::string tied_to;
  // Each rank has an entry of its own under this key, whole, of any kind, dtype and shape.
  bool per_rank = false;
  // The tensor was a NumPy array, and Python gives it back as one.
  bool from_numpy = false;
  // Every holder has the whole tensor, and as with a value, ranks need not agree on it. Copies are
  // compared whole, and kept if they differ, even in dtype or shape. Not with `per_rank`.
  bool may_differ = false;

  friend bool operator==(const Entry&, const Entry&) = default;
};

}  // namespace shardkeep
