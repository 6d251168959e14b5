// The way to the server for one request.
#pragma once

#include "shardkeep/client.h"

namespace shardkeep::internal::web {

struct Caller {
  // It has the token that came with the request, and no other.
  Client client;
  // Stops when the request's sender hangs up.
  CallOptions call;
};

}  // namespace shardkeep::internal::web
