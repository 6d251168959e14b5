// Handlers for the calls that have one request, made from ordinary functions.
#pragma once

#include <functional>
#include <memory>

#include "common/status.h"
#include "server/rpc/handler.h"

namespace shardkeep::server {

// Where a function puts its responses.
class Replies {
 public:
  virtual ~Replies() = default;
  // CANCELLED once the call is over.
  virtual absl::Status Send(const google::protobuf::MessageLite& response) = 0;
  // Cheap. Sends `response` if nothing has been sent for a second, so the client knows we live.
  virtual absl::Status KeepAlive(const google::protobuf::MessageLite& response) = 0;
};

using Answer = std::function<absl::Status(const CallContext&, const Inbound&, Replies&)>;

// Quick answers are made whole and then sent. A long one runs on a thread of its own, and Send
// waits for the client.
Method MakeMethod(Traffic traffic, Answer answer);

template <typename Request>
Method Streaming(Traffic traffic,
                 absl::Status (*answer)(const CallContext&, const Request&, Replies&)) {
  return MakeMethod(traffic, [answer](const CallContext& call, const Inbound& frame, Replies& out) {
    Request request;
    RETURN_IF_ERROR(Decode(frame, &request).status());
    return answer(call, request, out);
  });
}

template <typename Request, typename Response>
Method Unary(absl::Status (*answer)(const CallContext&, const Request&, Response&),
             Traffic traffic = Traffic::kChange) {
  return MakeMethod(traffic, [answer](const CallContext& call, const Inbound& frame, Replies& out) {
    Request request;
    RETURN_IF_ERROR(Decode(frame, &request).status());
    Response response;
    RETURN_IF_ERROR(answer(call, request, response));
    return out.Send(response);
  });
}

}  // namespace shardkeep::server
