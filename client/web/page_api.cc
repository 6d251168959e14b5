#include "client/web/page_api.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "client/formats/original.h"
#include "client/operations/as_json.h"
#include "common/names.h"
#include "common/retained_run.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::web {
namespace {

// What the run's next commit will expire, if that has no score.
std::vector<std::string> NextRemoved(std::span<const CheckpointInfo> run, const Retention& policy) {
  if (run.empty()) return {};
  RetainedRun retained(policy);
  for (const CheckpointInfo& it : run) {
    const auto score = it.labels.find(policy.best_label);
    retained.Put({.version = it.version,
                  .name = it.name,
                  .commit_time = it.commit_time,
                  .step = it.step,
                  .score = score == it.labels.end() ? nullptr : &score->second,
                  .is_held = it.pinned || !it.tags.empty()});
  }
  const absl::Time now = absl::Now();
  retained.Put({.version = run.back().version + 1, .name = {}, .commit_time = now});
  return retained.Expired(now);
}

class PageApi {
 public:
  PageApi(const Request& request, const Caller& caller, Revisions& revisions)
      : request_(request), caller_(caller), revisions_(revisions) {}

  absl::StatusOr<Json> Runs() const {
    ASSIGN_OR_RETURN(const std::vector<RunInfo> runs, client().ListRuns(call()));
    return Json::ArrayOf(runs, RunJson);
  }

  absl::StatusOr<Json> Run() const {
    ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> run, client().List(name(), call()));
    ASSIGN_OR_RETURN(const Retention policy, Admin(client()).GetRetention(name(), call()));
    return Json::Object{{"checkpoints", Json::ArrayOf(run, CheckpointJson)},
                        {"retention", RetentionJson(policy)},
                        {"next_removed", Json::ArrayOf(NextRemoved(run, policy))}};
  }

  absl::StatusOr<Json> Status() const {
    ASSIGN_OR_RETURN(const ServerStatus status, Admin(client()).Status(call()));
    return StatusJson(status);
  }

  absl::StatusOr<Json> Entries() const {
    ASSIGN_OR_RETURN(const auto opened, client().Open(name(), {.call = call(), .all_ranks = true}));
    Json::Array entries;
    for (const StoredEntry& stored : opened->entries()) {
      if (!IsRecord(stored.entry)) entries.emplace_back(EntryJson(stored));
    }
    Json::Object json{{"checkpoint", CheckpointJson(opened->info())}};
    json.emplace_back("entries", std::move(entries));
    return json;
  }

  absl::StatusOr<Json> Shards() const {
    ASSIGN_OR_RETURN(const auto opened,
                     client().Open(name(), {.call = call(), .all_ranks = true, .shards = true}));
    RETURN_IF_ERROR(CheckVersion(opened->info()));
    const std::string key = request_.Parameter("key");
    for (const StoredEntry& stored : opened->entries()) {
      if (stored.entry.key != key) continue;
      return Json::Object{{"shards", Json::ArrayOf(stored.shards, ShardJson)}};
    }
    return NotFound("{} has no key {}", name(), Quote(key));
  }

  absl::StatusOr<Json> Stats() const {
    std::vector<std::string> keys;
    if (request_.query.contains("key")) keys.push_back(request_.Parameter("key"));
    ASSIGN_OR_RETURN(const auto all, Admin(client()).Stats(name(), keys, call()));
    ASSIGN_OR_RETURN(const CheckpointInfo after, client().Get(name(), call()));
    RETURN_IF_ERROR(CheckVersion(after));
    return Json::ArrayOf(all, [](const TensorStats& stats) {
      Json::Object json = StatsJson(stats);
      json.insert(json.begin(), {{"key", stats.key}, {"rank", stats.owner}});
      return json;
    });
  }

  absl::StatusOr<Json> Differences() const {
    const DiffOptions options{.values = request_.Parameter("values") == "1", .call = call()};
    ASSIGN_OR_RETURN(const DiffReport report, Diff(client(), request_.Parameter("before"), client(),
                                                   request_.Parameter("after"), options));
    return DiffJson(report);
  }

  absl::StatusOr<Json> Files() const {
    ASSIGN_OR_RETURN(const auto revision, revisions_.Find(caller_, name()));
    const std::string& exact = revision->checkpoint.name;
    RETURN_IF_ERROR(CheckVersion(revision->checkpoint));
    const auto file_json = [&](const ServedFile& file) {
      return Json::Object{
          {"path", file.path}, {"bytes", file.bytes}, {"url", revision->UrlOf(file)}};
    };
    return Json::Object{{"repository", RepositoryOfRun(RunOf(exact))},
                        {"revision", revision->Spelling()},
                        {"files", Json::ArrayOf(revision->files, file_json)},
                        {"notes", Json::ArrayOf(revision->notes)}};
  }

 private:
  const Client& client() const { return caller_.client; }
  const CallOptions& call() const { return caller_.call; }
  std::string name() const { return request_.Parameter("name"); }

  // So that the parts of one view are all of the checkpoint that it began with.
  absl::Status CheckVersion(const CheckpointInfo& info) const {
    if (request_.Parameter("version") == std::to_string(info.version)) return absl::OkStatus();
    return Error({Reason::kOverwriteRace}, "{} has been overwritten; load the page again", name());
  }

  const Request& request_;
  const Caller& caller_;
  Revisions& revisions_;
};

}  // namespace

absl::StatusOr<Json> AnswerPage(std::string_view question, const Request& request,
                                const Caller& caller, Revisions& revisions) {
  const PageApi api(request, caller, revisions);
  if (question == "runs") return api.Runs();
  if (question == "run") return api.Run();
  if (question == "status") return api.Status();
  if (question == "checkpoint") return api.Entries();
  if (question == "shards") return api.Shards();
  if (question == "stats") return api.Stats();
  if (question == "diff") return api.Differences();
  if (question == "files") return api.Files();
  return NotFound("there is no such route");
}

}  // namespace shardkeep::internal::web
