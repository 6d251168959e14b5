// The client's calls, with their options and results.
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "call.h"
#include "checkpoint.h"
#include "client/rpc/identity.h"
#include "module.h"
#include "save_state.h"

namespace shardkeep::internal::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

nb::object ResultType(const char* name) {
  return nb::module_::import_("shardkeep._results").attr(name);
}

Client MakeClient(std::string address, std::string token, bool tls, std::string ca_cert,
                  std::string client_cert, std::string client_key) {
  return Unwrap(Client::Create({.address = std::move(address),
                                .token = std::move(token),
                                .tls = tls,
                                .tls_ca_file = std::move(ca_cert),
                                .tls_cert_file = std::move(client_cert),
                                .tls_key_file = std::move(client_key)}));
}

void Ping(const Client& client, double timeout) {
  Call call(timeout);
  call.Run([&] { return client.Ping(call.options()); });
}

bool Supports(const Client& client, std::string_view feature, double timeout) {
  Call call(timeout);
  return call.Run([&] { return client.Supports(feature, call.options()); });
}

nb::object Save(const Client& client, std::string_view name, SaveState& state, SaveOptions options,
                double timeout, nb::handle on_progress) {
  Call call(timeout, on_progress);
  options.call = call.options();
  const std::span<const SaveEntry> entries = state.Prepare(call);
  const SaveResult result = call.Run([&] { return client.Save(name, entries, options); });
  return ResultType("SaveReport")(
      "checkpoint"_a = ToPython(result.checkpoint), "sent_bytes"_a = result.sent_bytes,
      "reused_bytes"_a = result.reused_bytes, "plan_cached"_a = result.plan_cached,
      "differing_keys"_a = result.differing_keys);
}

void AbandonSave(const Client& client, std::string_view name, std::string_view why,
                 SaveOptions options, double timeout) {
  Call call(timeout);
  options.call = call.options();
  call.Run([&] { return client.AbandonSave(name, why, options); });
}

OpenCheckpoint Open(const Client& client, std::string_view name, const Member& member,
                    bool all_ranks, double timeout, const std::string& since) {
  Call call(timeout);
  const OpenOptions options = {
      .member = member, .call = call.options(), .all_ranks = all_ranks, .since = since};
  return OpenCheckpoint(call.Run([&] { return client.Open(name, options); }));
}

nb::object Get(const Client& client, std::string_view name, double timeout) {
  Call call(timeout);
  return ToPython(call.Run([&] { return client.Get(name, call.options()); }));
}

nb::list List(const Client& client, std::string_view run, double timeout) {
  Call call(timeout);
  nb::list checkpoints;
  for (const CheckpointInfo& info : call.Run([&] { return client.List(run, call.options()); })) {
    checkpoints.append(ToPython(info));
  }
  return checkpoints;
}

// A Follower whose wait another thread can end.
struct StoppableFollower {
  nb::object Next(double wait_seconds, double timeout) {
    Call call(timeout);
    const CallOptions options{call.options().timeout, [&](int64_t done_bytes) {
                                return !*is_stopped && call.options().keep_going(done_bytes);
                              }};
    const std::optional<CheckpointInfo> next = call.Run([&] {
      auto found = follower->Next(absl::Seconds(wait_seconds), options);
      return *is_stopped ? std::nullopt : found;
    });
    return next ? ToPython(*next) : nb::none();
  }

  std::unique_ptr<Follower> follower;
  std::unique_ptr<std::atomic<bool>> is_stopped = std::make_unique<std::atomic<bool>>();
};

StoppableFollower Follow(const Client& client, std::string_view run, const std::string& after,
                         std::optional<uint64_t> after_version, bool newest, double timeout) {
  Call call(timeout);
  return {
      call.Run([&] { return client.Follow(run, {after, after_version, newest, call.options()}); })};
}

nb::list ListRuns(const Client& client, double timeout) {
  Call call(timeout);
  nb::list names;
  for (const RunInfo& run : call.Run([&] { return client.ListRuns(call.options()); })) {
    names.append(run.name);
  }
  return names;
}

void Delete(const Client& client, std::string_view name, double timeout) {
  Call call(timeout);
  call.Run([&] { return client.Delete(name, call.options()); });
}

void BindOptions(nb::module_& module) {
  nb::class_<Member>(module, "Member")
      .def(nb::init<>())
      .def_rw("job", &Member::job)
      .def_rw("group", &Member::group)
      .def_rw("rank", &Member::rank)
      .def_rw("world_size", &Member::world_size)
      .def("number_call", [](Member& self, std::string_view kind, std::string_view name,
                             uint64_t first) { self.call = NumberCall(self, kind, name, first); });
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::init<>())
      .def_rw("member", &SaveOptions::member)
      .def_rw("overwrite", &SaveOptions::overwrite)
      .def_rw("compress", &SaveOptions::compress)
      .def_rw("delta", &SaveOptions::delta)
      .def_rw("parent", &SaveOptions::parent)
      .def_rw("step", &SaveOptions::step, nb::arg("step").none())
      .def_rw("base", &SaveOptions::base)
      .def_rw("labels", &SaveOptions::labels);
}

}  // namespace

nb::object ToDatetime(absl::Time time) {
  const nb::module_ datetime = nb::module_::import_("datetime");
  return datetime.attr("datetime")
      .attr("fromtimestamp")(absl::ToDoubleSeconds(time - absl::UnixEpoch()),
                             datetime.attr("timezone").attr("utc"));
}

nb::object ToPython(const CheckpointInfo& info) {
  const auto unless_empty = [](const std::string& name) {
    return name.empty() ? std::nullopt : std::optional(name);
  };
  return ResultType("CheckpointInfo")(
      "name"_a = info.name, "version"_a = info.version, "step"_a = info.step,
      "labels"_a = info.labels, "commit_time"_a = ToDatetime(info.commit_time),
      "world_size"_a = info.world_size, "entries"_a = info.entries,
      "logical_bytes"_a = info.logical_bytes, "stored_bytes"_a = info.stored_bytes,
      "pinned"_a = info.pinned, "tags"_a = info.tags, "parent"_a = unless_empty(info.parent),
      "rewound_from"_a = unless_empty(info.rewound_from));
}

void BindClient(nb::module_& module) {
  BindOptions(module);
  nb::class_<StoppableFollower>(module, "Follower")
      .def("next", &StoppableFollower::Next)
      .def("stop", [](StoppableFollower& self) { *self.is_stopped = true; });
  nb::class_<Client>(module, "Client")
      .def(nb::new_(&MakeClient), "address"_a, "token"_a = "", "tls"_a = false, "ca_cert"_a = "",
           "client_cert"_a = "", "client_key"_a = "")
      .def("ping", Ping)
      .def("supports", Supports)
      .def("save", Save, "name"_a, "state"_a, "options"_a, "timeout"_a, "on_progress"_a.none())
      .def("abandon_save", AbandonSave)
      .def("open", Open, "name"_a, "member"_a, "all_ranks"_a, "timeout"_a, "since"_a = "")
      .def("follow", Follow, "run"_a, "after"_a, "after_version"_a.none(), "newest"_a, "timeout"_a)
      .def("get", Get)
      .def("checkpoints", List)
      .def("runs", ListRuns)
      .def("delete", Delete);
}

}  // namespace shardkeep::internal::python
