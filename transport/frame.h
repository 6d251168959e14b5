// gRPC messages as scattered bytes, so that tensor data is never copied into or out of a protobuf.
//
// A data message is ordinary protobuf whose field 15 is its payload. We encode the other fields,
// then the payload's tag and length, and let the payload's own memory follow. Generated clients in
// any language read and write the same bytes.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/bytes.h"

namespace google::protobuf {
class MessageLite;
}

namespace shardkeep {

// A message to send.
struct Outbound {
  std::string head;
  std::vector<Bytes> payload;
  // Kept alive until the transport has finished with the payload.
  std::shared_ptr<const void> owner;
};

Outbound Encode(const google::protobuf::MessageLite& message, std::vector<Bytes> payload = {},
                std::shared_ptr<const void> owner = nullptr);

// A received message, in the transport's own buffers.
struct Inbound {
  std::vector<Bytes> slices;
  std::shared_ptr<const void> owner;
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

// Parses every field but the payload into `message`, and returns the payload, which borrows from
// `frame`.
absl::StatusOr<SliceReader> Decode(const Inbound& frame, google::protobuf::MessageLite* message);

}  // namespace shardkeep
