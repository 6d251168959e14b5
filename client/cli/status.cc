// `status`, and `abort` for the operations that it lists.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/table.h"
#include "client/operations/phase.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

constexpr size_t kRanksShown = 8;

std::string Title(const Operation& operation) {
  return fmt::format("{} of {}", operation.phase == Operation::Phase::kLoading ? "load" : "save",
                     Printable(operation.name));
}

// Those with the most left to do.
std::string RanksText(std::vector<RankProgress> ranks) {
  std::erase_if(ranks, [](const RankProgress& r) { return r.connected && r.total_bytes == 0; });
  std::ranges::sort(ranks, {}, [](const RankProgress& rank) {
    return std::tuple(rank.connected, rank.done_bytes - rank.total_bytes, rank.rank);
  });
  Table table({{""}, Right(""), {""}, Right(""), {""}});
  for (const RankProgress& rank : std::span(ranks).first(std::min(ranks.size(), kRanksShown))) {
    table.Add({fmt::format("  rank {}", rank.rank), HumanBytes(rank.done_bytes), "of",
               HumanBytes(rank.total_bytes), rank.connected ? "" : "disconnected"});
  }
  if (ranks.size() <= kRanksShown) return table.ToString();
  return table.ToString() + fmt::format("  and {} more\n", ranks.size() - kRanksShown);
}

std::string OperationText(const Operation& operation) {
  std::string text = fmt::format(
      "\n{}  {} by {}{}\n  {}; open for {}, idle for {}\n", IdOf(operation), Title(operation),
      Count(operation.world_size, "rank"),
      operation.job.empty() ? "" : " of job " + Quote(operation.job), PhaseName(operation.phase),
      HumanDuration(operation.age), HumanDuration(operation.idle));
  if (!operation.waiting_for.empty()) {
    text += fmt::format("  waiting for {}\n", DescribeRanks(operation.waiting_for));
  }
  return text + RanksText(operation.ranks);
}

std::string DescriptorsText(const ServerStatus& status) {
  std::string text = fmt::format("{} open of {}", status.open_descriptors, status.descriptor_limit);
  if (status.refused_connections == 0) return text;
  return fmt::format("{}; {} refused, so raise the limit", text,
                     Count(status.refused_connections, "connection"));
}

std::string StatusText(const ServerStatus& status, std::string_view address) {
  Table table({{""}, {""}});
  table.Add({"Server", fmt::format("{}, version {}, up for {}", address, status.version,
                                   HumanDuration(absl::Now() - status.start_time))});
  if (status.capacity_bytes > 0) {  // The caller may read every project.
    table.Add({"Disk", fmt::format("{} free of {}", HumanBytes(status.free_bytes),
                                   HumanBytes(status.capacity_bytes))});
    table.Add(
        {"Stored",
         fmt::format("{} of {} in {} of packs; reuse saved {}",
                     Count(status.checkpoints, "checkpoint"), HumanBytes(status.logical_bytes),
                     HumanBytes(status.pack_bytes), HumanBytes(status.reused_bytes))});
  }
  if (status.descriptor_limit > 0) table.Add({"Files", DescriptorsText(status)});
  for (const std::string& server : status.data_servers)
    table.Add({"Data server", Printable(server)});
  if (status.damaged_pieces > 0) {
    table.Add(
        {"Damaged", Count(status.damaged_pieces, "piece") + "; 'shardkeep verify' says more"});
  }
  if (!status.read_only_reason.empty()) table.Add({"Read-only", status.read_only_reason});
  std::string text = table.ToString();
  for (const Operation& operation : status.operations) text += OperationText(operation);
  return status.operations.empty() ? text + "\nNo saves or loads are open.\n" : text;
}

Outcome Watch(const Context& context) {
  const std::string separator = isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[J" : "\n";
  while (!Interrupted() && std::ferror(stdout) == 0) {
    ASSIGN_OR_RETURN(const ServerStatus status, Admin(context.client()).Status(context.call()));
    Write(context.json() ? StatusJson(status).Compact() + "\n"
                         : separator + StatusText(status, context.server()));
    sleep(1);
  }
  return ExitCode::kInterrupted;
}

Outcome Status(const Arguments& arguments, Context& context) {
  if (arguments.Has("--watch")) return Watch(context);
  ASSIGN_OR_RETURN(const ServerStatus status, Admin(context.client()).Status(context.call()));
  context.Print([&] { return StatusJson(status); },
                [&] { return StatusText(status, context.server()); });
  return ExitCode::kOk;
}

Outcome Abort(const Arguments& arguments, Context& context) {
  const std::string id = arguments.Text("ID");
  const bool dry_run = arguments.Has("--dry-run");
  const Admin admin(context.client());
  ASSIGN_OR_RETURN(const ServerStatus status, admin.Status(context.call()));
  const auto operation = std::ranges::find(status.operations, id, IdOf);
  if (operation == status.operations.end()) {
    return NotFound("no open save or load has the id {}; 'shardkeep status' lists them", Quote(id));
  }
  if (!dry_run) RETURN_IF_ERROR(admin.Abort(operation->id, context.call()));
  context.Print(
      [&] { return Json::Object{{"aborted", OperationJson(*operation)}, {"dry_run", dry_run}}; },
      [&] {
        return fmt::format("{} the {}.{}\n", dry_run ? "Would abort" : "Aborted", Title(*operation),
                           DryRunNote(dry_run));
      });
  return ExitCode::kOk;
}

}  // namespace

Command StatusCommand() {
  return {.name = "status",
          .summary = "Show the server's space, and its open saves and loads",
          .parameters = {ServerParameter(),
                         {.name = "--watch", .help = "Refresh every second, until interrupted"}},
          .examples = {"status", "status --watch"},
          .run = Status};
}

Command AbortCommand() {
  return {.name = "abort",
          .summary = "End an open save or load, on every rank",
          .parameters = {{.name = "ID", .help = "As status shows it", .arity = Arity::kRequired},
                         ServerParameter(),
                         DryRunParameter()},
          .examples = {"abort 5f0c9a31d27e84b6"},
          .run = Abort};
}

}  // namespace shardkeep::internal::cli
