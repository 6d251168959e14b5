// gRPC messages as scattered bytes, so that tensor data is never copied into or out of a protobuf.
//
// A data message is ordinary protobuf whose field 15 is its payload. We encode the other fields,
// then the payload's tag and length, and let the payload's own memory follow. Generated clients in
// any language read and write the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/bytes.h"

namespace google::protobuf {
class MessageLite;
}

namespace shardkeep {

class Hasher;

inline constexpr uint64_t kPayloadField = 15;

// What protobuf puts before the contents of a `bytes` field with that number.
std::string FieldHead(uint64_t field, size_t length_bytes);

// Bytes of a payload that are still in a file.
struct FileRange {
  int descriptor = -1;
  int64_t offset_bytes = 0;
  size_t length_bytes = 0;
  // How many of the payload's parts in memory come before it.
  size_t position = 0;
};

// A message to send.
struct Outbound {
  size_t PayloadBytes() const;
  // What goes between `head` and the payload to make them one protobuf message.
  std::string PayloadTag() const;

  // Every field but the payload.
  std::string head;
  std::vector<Bytes> payload;
  // Kept alive until the transport has finished with the payload.
  std::shared_ptr<const void> owner;
  // In order. Only the direct channel takes these.
  std::vector<FileRange> files = {};
};

Outbound Encode(const google::protobuf::MessageLite& message, std::vector<Bytes> payload = {},
                std::shared_ptr<const void> owner = nullptr);

// A payload that is still on its way, and so can be received straight into its place.
class Inflow {
 public:
  virtual ~Inflow() = default;
  virtual size_t remaining() const = 0;
  // Waits for at least one byte, and returns how much of `out` it filled.
  virtual absl::StatusOr<size_t> ReceiveSome(MutableBytes out) = 0;
};

// A received message, in the transport's own buffers.
struct Inbound {
  std::vector<Bytes> slices;
  std::shared_ptr<const void> owner;
  // If set, the payload is not in `slices`. Take all of it before receiving another message.
  Inflow* inflow = nullptr;
};

// Reads scattered bytes from front to back. It borrows them.
class SliceReader {
 public:
  explicit SliceReader(std::vector<Bytes> slices = {});

  size_t remaining() const { return remaining_; }

  // Passes the next `length` bytes to `use`, in as many parts as they lie in.
  template <typename Use>
  void Consume(size_t length, const Use& use) {
    while (length > 0) {
      const Bytes part = Next(length);
      use(part);
      length -= part.size();
    }
  }

  void CopyTo(MutableBytes out);

 private:
  Bytes Next(size_t max_bytes);

  std::vector<Bytes> slices_;
  size_t next_ = 0;
  size_t remaining_ = 0;
};

// Reads a payload from front to back, wherever it is.
class PayloadReader {
 public:
  explicit PayloadReader(std::vector<Bytes> slices) : slices_(std::move(slices)) {}
  explicit PayloadReader(Inflow& inflow) : inflow_(&inflow) {}

  size_t remaining() const {
    return inflow_ != nullptr ? inflow_->remaining() : slices_.remaining();
  }

  // Fills `out`, which is no longer than what remains. `hasher` is given the bytes from `out`,
  // while they are still in the CPU's cache.
  absl::Status CopyTo(MutableBytes out, Hasher* hasher = nullptr);

 private:
  SliceReader slices_;
  Inflow* inflow_ = nullptr;
};

// Parses every field but the payload into `message`, and returns the payload, which borrows from
// `frame`.
absl::StatusOr<PayloadReader> Decode(const Inbound& frame, google::protobuf::MessageLite* message);

}  // namespace shardkeep
