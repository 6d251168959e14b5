// Hands frames to gRPC and takes them from it, without copying their payloads.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "transport/frame.h"

namespace shardkeep {

grpc::ByteBuffer ToByteBuffer(const Outbound& frame);

// Leaves `buffer` empty.
Inbound TakeInbound(grpc::ByteBuffer& buffer);

}  // namespace shardkeep
