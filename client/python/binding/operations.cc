// The operator's calls. Each returns the dataclasses of shardkeep.admin.
#include <nanobind/stl/filesystem.h>

#include <optional>
#include <string>
#include <vector>

#include "call.h"
#include "client/copy/copy.h"
#include "client/copy/sync.h"
#include "client/operations/addresses.h"
#include "client/operations/cautions.h"
#include "client/operations/collect.h"
#include "client/operations/diff.h"
#include "client/operations/inspect.h"
#include "client/operations/phase.h"
#include "client/operations/private_server.h"
#include "module.h"

namespace shardkeep::internal::python {
namespace {

// `fields` are in the dataclass's order.
nb::object Make(const char* type, const auto&... fields) {
  return nb::module_::import_("shardkeep.admin").attr(type)(fields...);
}

nb::object ToTimedelta(absl::Duration duration) {
  return nb::module_::import_("datetime").attr("timedelta")(0, absl::ToDoubleSeconds(duration));
}

nb::list ListOf(const auto& items, auto convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

nb::object TypeOf(const std::optional<Entry>& entry) {
  if (!entry) return nb::none();
  const int64_t bytes = Box::Whole(entry->shape).elements() * ElementBytes(entry->dtype);
  if (entry->kind != EntryKind::kTensor) {
    const char* kind = entry->kind == EntryKind::kFile ? "file" : "value";
    return Make("EntryType", std::string(kind), nb::none(), nb::none(), bytes);
  }
  const nb::object dtype = nb::module_::import_("shardkeep._state.frameworks")
                               .attr("dtype_of")(static_cast<int>(entry->dtype));
  return Make("EntryType", std::string("tensor"), dtype, ToTuple(entry->shape), bytes);
}

nb::object EntryOf(const InspectedEntry& inspected) {
  const auto& [stored, stats] = inspected;
  const nb::list shards = ListOf(stored.shards, [](const StoredShard& shard) {
    return Make("StoredShard", ToTuple(shard.box.offsets), ToTuple(shard.box.sizes), shard.rank);
  });
  const std::string& tied_to = stored.entry.tied_to;
  return Make("EntryInfo", stored.entry.key, TypeOf(stored.entry),
              tied_to.empty() ? std::nullopt : std::optional(tied_to), stored.owner,
              stored.replicas_differ, shards,
              stats ? Make("TensorStats", stats->min, stats->max, stats->mean, stats->nans,
                           stats->infinities)
                    : nb::none());
}

nb::list InspectEntries(const Client& client, std::string_view name,
                        const std::vector<std::string>& keys, bool stats, double timeout) {
  Call call(timeout);
  const Inspection inspection =
      call.Run([&] { return Inspect(client, name, {keys, stats, call.options()}); });
  return ListOf(inspection.entries, EntryOf);
}

nb::object Compare(const Client& client, std::string_view before, std::string_view after,
                   const std::vector<std::string>& keys, bool values, double timeout) {
  Call call(timeout);
  const DiffReport report =
      call.Run([&] { return Diff(client, before, client, after, {keys, values, call.options()}); });
  const nb::list differences = ListOf(report.differences, [](const Difference& d) {
    return Make("Difference", d.key, d.rank, ChangeName(d.change), TypeOf(d.before),
                TypeOf(d.after), d.max_difference);
  });
  return nb::make_tuple(differences, report.notes);
}

nb::object Verify(const Client& client, std::string_view scope, double timeout) {
  Call call(timeout);
  const VerifyResult result = call.Run([&] { return Admin(client).Verify(scope, call.options()); });
  const nb::list damage = ListOf(result.damage, [](const Damage& d) {
    return Make("Damage", d.name, d.keys, d.key_count, d.problem);
  });
  return Make("VerifyReport", result.checkpoints, result.verified_bytes, damage);
}

nb::object CopyCheckpoint(const Client& client, std::string_view source,
                          std::string_view destination, bool overwrite, double timeout) {
  Call call(timeout);
  return ToPython(
      call.Run([&] { return Copy(client, source, destination, {call.options(), overwrite}); }));
}

std::string WarnOfAddress(const Client& client, std::string_view name, double timeout) {
  Call call(timeout);
  return call.Run(
      [&] { return absl::StatusOr<std::string>(AddressWarning(client, name, call.options())); });
}

nb::object SetPinned(const Client& client, std::string_view name, bool pinned, double timeout) {
  Call call(timeout);
  return ToPython(call.Run([&] { return Admin(client).SetPinned(name, pinned, call.options()); }));
}

nb::object Label(const Client& client, std::string_view name,
                 const std::map<std::string, std::string>& set,
                 const std::vector<std::string>& remove, uint64_t version, double timeout) {
  std::map<std::string, std::optional<std::string>> labels(set.begin(), set.end());
  for (const std::string& label : remove) labels.try_emplace(label);
  Call call(timeout);
  return ToPython(
      call.Run([&] { return Admin(client).Label(name, labels, call.options(), version); }));
}

nb::object Tag(const Client& client, std::string_view name, std::string_view tag, double timeout) {
  Call call(timeout);
  return ToPython(call.Run([&] { return Admin(client).Tag(name, tag, call.options()); }));
}

nb::object Untag(const Client& client, std::string_view tag, double timeout) {
  Call call(timeout);
  return ToPython(call.Run([&] { return Admin(client).Untag(tag, call.options()); }));
}

void Synchronize(const Client& from, std::string_view source, const Client& to,
                 std::string_view destination, bool overwrite, bool compress, bool follow,
                 nb::handle on_change, nb::handle on_progress, double timeout) {
  Call call(timeout, on_progress);
  const auto report = [&](SyncChange change, const CheckpointInfo& info) {
    // What it raises ends the call at the next keep_going.
    call.CallBack([&] { on_change(SyncChangeName(change), ToPython(info)); }).IgnoreError();
  };
  call.Run([&] {
    return Admin(from).Sync(source, to, destination,
                            {call.options(), overwrite, compress, follow, report});
  });
}

nb::object SetRetention(const Client& client, std::string_view run, int keep_last,
                        int64_t keep_every_steps, int keep_best, const std::string& best_label,
                        bool best_is_highest, double within_seconds, bool keep_unscored,
                        bool dry_run, double timeout) {
  const Retention policy{keep_last,    keep_every_steps, keep_best,
                         best_label,   best_is_highest,  absl::Seconds(within_seconds),
                         keep_unscored};
  Call call(timeout);
  const RetentionResult result =
      call.Run([&] { return Admin(client).SetRetention(run, policy, dry_run, call.options()); });
  return Make("RetentionReport", result.deleted_names, result.deleted, result.deleted_bytes,
              result.kept);
}

nb::object GetRetention(const Client& client, std::string_view run, double timeout) {
  Call call(timeout);
  const Retention policy =
      call.Run([&] { return Admin(client).GetRetention(run, call.options()); });
  return Make("Retention", policy.keep_last, policy.keep_every_steps, policy.keep_best,
              policy.best_label, policy.best_is_highest, ToTimedelta(policy.keep_within),
              policy.keep_unscored);
}

nb::object Collect(const Client& client, bool dry_run, double timeout) {
  Call call(timeout);
  const CollectResult result =
      call.Run([&] { return CollectWhenAllowed(client, dry_run, call.options()); });
  return Make("GcReport", result.freed_bytes, result.deleted_packs, result.moved_bytes);
}

nb::object OperationOf(const Operation& open) {
  const nb::list ranks = ListOf(open.ranks, [](const RankProgress& rank) {
    return Make("RankProgress", rank.rank, rank.done_bytes, rank.total_bytes, rank.connected);
  });
  return Make("Operation", open.id, open.name, open.job, PhaseName(open.phase), open.world_size,
              ToTimedelta(open.age), ToTimedelta(open.idle), ranks, open.waiting_for);
}

nb::object Status(const Client& client, double timeout) {
  Call call(timeout);
  const ServerStatus status = call.Run([&] { return Admin(client).Status(call.options()); });
  return Make("ServerStatus", status.version, ToDatetime(status.start_time),
              status.read_only_reason, status.capacity_bytes, status.free_bytes, status.checkpoints,
              status.logical_bytes, status.reused_bytes, status.pack_bytes, status.damaged_pieces,
              ListOf(status.operations, OperationOf), status.data_servers, status.open_descriptors,
              status.descriptor_limit, status.refused_connections);
}

void Abort(const Client& client, uint64_t id, double timeout) {
  Call call(timeout);
  call.Run([&] { return Admin(client).Abort(id, call.options()); });
}

// A PrivateServer that Python can drop without waiting for the garbage collector.
struct Hold {
  std::string address;
  std::shared_ptr<PrivateServer> server;

  const PrivateServer& get() const {
    if (!server) throw nb::value_error("the server has been released");
    return *server;
  }
};

Hold JoinServer(const Path& directory, const Path& program, double timeout) {
  Call call(timeout);
  std::shared_ptr<PrivateServer> server =
      call.Run([&] { return PrivateServer::Join(directory, program, call.options()); });
  return {server->address(), std::move(server)};
}

}  // namespace

void BindOperations(nb::module_& module) {
  nb::class_<Hold>(module, "PrivateServer")
      .def(nb::new_(&JoinServer))
      .def_ro("address", &Hold::address)
      .def("connect", [](const Hold& self) { return Unwrap(self.get().Connect()); })
      .def("check_in_place", [](const Hold& self) { Unwrap(self.get().CheckInPlace()); })
      .def("release", [](Hold& self) { self.server.reset(); });
  module.def("address_warning", WarnOfAddress);
  module.def("rewind_warning", RewindWarning);
  module.def("inspect", InspectEntries);
  module.def("diff", Compare);
  module.def("verify", Verify);
  module.def("copy", CopyCheckpoint);
  module.def("set_pinned", SetPinned);
  module.def("label", Label);
  module.def("tag", Tag);
  module.def("untag", Untag);
  module.def("sync", Synchronize);
  module.def("set_retention", SetRetention);
  module.def("get_retention", GetRetention);
  module.def("collect", Collect);
  module.def("status", Status);
  module.def("abort", Abort);
}

}  // namespace shardkeep::internal::python
