#include "server/rpc/methods.h"

#include "shardkeep/v1/admin.pb.h"
#include "shardkeep/v1/cluster.pb.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::server {

std::vector<const google::protobuf::ServiceDescriptor*> AllServices() {
  return {v1::SaveRequest::descriptor()->file()->service(0),
          v1::WriteRequest::descriptor()->file()->service(0),
          v1::PingRequest::descriptor()->file()->service(0),
          v1::RegisterRequest::descriptor()->file()->service(0)};
}

Methods AllMethods() {
  Methods methods = {
      {"shardkeep.v1.PlanningService.Save", {Traffic::kSave, MakeSaveHandler}},
      {"shardkeep.v1.PlanningService.Load", {Traffic::kLoad, MakeLoadHandler}},
      {"shardkeep.v1.DataService.Write", {Traffic::kData, MakeWriteHandler, RequiredRole::kData}},
      {"shardkeep.v1.DataService.Read", {Traffic::kData, MakeReadHandler, RequiredRole::kData}},
      {"shardkeep.v1.DataService.LendPack", LendPackMethod()},
      {"shardkeep.v1.AdminService.AwaitCheckpoint", {Traffic::kQuery, MakeFollowHandler}},
  };
  for (const Methods& admin : {CatalogMethods(), UpkeepMethods()}) {
    for (const auto& [name, method] : admin) methods["shardkeep.v1.AdminService." + name] = method;
  }
  for (const auto& [name, method] : ClusterMethods())
    methods["shardkeep.v1.ClusterService." + name] = method;
  methods.at("shardkeep.v1.DataService.LendPack").role = RequiredRole::kData;
  methods.at("shardkeep.v1.AdminService.Ping").role = RequiredRole::kAny;
  return methods;
}

}  // namespace shardkeep::server
