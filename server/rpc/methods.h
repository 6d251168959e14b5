// The handler of every method in the wire API.
#pragma once

#include <memory>
#include <vector>

#include "server/rpc/handler.h"

namespace google::protobuf {
class ServiceDescriptor;
}

namespace shardkeep::server {

std::vector<const google::protobuf::ServiceDescriptor*> AllServices();
Methods AllMethods();

// Its parts.
std::unique_ptr<Handler> MakeSaveHandler(CallContext context);
std::unique_ptr<Handler> MakeLoadHandler(CallContext context);
std::unique_ptr<Handler> MakeWriteHandler(CallContext context);
std::unique_ptr<Handler> MakeReadHandler(CallContext context);
std::unique_ptr<Handler> MakeFollowHandler(CallContext context);
Method LendPackMethod();
Methods CatalogMethods();
Methods UpkeepMethods();
Methods ClusterMethods();

}  // namespace shardkeep::server
