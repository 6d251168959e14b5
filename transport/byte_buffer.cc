#include "transport/byte_buffer.h"

#include <vector>

#include "common/status.h"

namespace shardkeep {

grpc::ByteBuffer ToByteBuffer(const Outbound& frame) {
  using Owner = std::shared_ptr<const void>;
  std::vector<grpc::Slice> slices;
  slices.reserve(frame.payload.size() + 1);
  CHECK(frame.files.empty());
  slices.emplace_back(frame.head + frame.PayloadTag());
  for (const Bytes part : frame.payload) {
    // gRPC takes a mutable pointer, but only reads through it.
    slices.emplace_back(
        const_cast<std::byte*>(part.data()), part.size(),
        [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(frame.owner));
  }
  return {slices.data(), slices.size()};
}

Inbound TakeInbound(grpc::ByteBuffer& buffer) {
  auto slices = std::make_shared<std::vector<grpc::Slice>>();
  // This fails only for a buffer that holds no message, which then reads as an empty one.
  buffer.Dump(slices.get()).IgnoreError();
  buffer.Clear();
  Inbound frame{{}, slices};
  frame.slices.reserve(slices->size());
  for (const grpc::Slice& slice : *slices) {
    frame.slices.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  return frame;
}

}  // namespace shardkeep
