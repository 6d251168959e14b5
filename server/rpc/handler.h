// What one call does, apart from its transport and from threads.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/status.h"
#include "server/access/access.h"
#include "server/base/threads.h"
#include "server/rpc/lane.h"
#include "server/rpc/roles.h"
#include "transport/frame.h"

namespace shardkeep::server {

// Its methods run one at a time. They may block on the disk, but on a client only to receive the
// payload of the request in hand. Poll is repeated until it says to wait, and only then is a
// request delivered, so a client that does not read its replies is not read from either. A handler
// is destroyed when its call ends, however that happens, and before the client is told.
class Handler {
 public:
  // For a request, or for the waker.
  struct Wait {};
  // For the waker alone.
  struct Hold {};
  // A status ends the call.
  using Step = std::variant<Wait, Hold, Outbound, absl::Status>;

  virtual ~Handler() = default;
  virtual Step Poll() = 0;
  // An error ends the call.
  virtual absl::Status OnRequest(const Inbound& request) = 0;
  virtual absl::Status OnRequestsEnd() = 0;
};

struct CallContext {
  // For methods that need the catalog role.
  Store& store() const { return *roles.store; }

  const Roles& roles;
  // Authenticated. The handler requires its rights before it touches the store.
  Caller caller;
  Waker wake;
  const Lane& lane;
  // Whether a reply's payload may have Outbound::files.
  bool takes_files = false;
};

// Calls of each kind have threads and a limit of their own, so that none can starve another.
enum class Traffic {
  kSave,
  kLoad,
  kChange,  // Waits for the log.
  kData,
  kLongWork,
  // These two never wait for a blob.
  kHeartbeat,
  kQuery,
};

// Which role a server must have to answer.
enum class RequiredRole { kCatalog, kData, kAny };

struct Method {
  Traffic traffic;
  std::function<std::unique_ptr<Handler>(CallContext)> make_handler;
  RequiredRole role = RequiredRole::kCatalog;
};

// By full name, such as "shardkeep.v1.DataService.Read".
using Methods = std::map<std::string, Method>;

}  // namespace shardkeep::server
