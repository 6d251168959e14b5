#include "client/rpc/identity.h"

#include <pthread.h>

#include <chrono>
#include <map>
#include <tuple>

#include "common/bytes.h"
#include "common/digest.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/convert.h"

namespace shardkeep::internal {
namespace {

const std::chrono::steady_clock::time_point kLoadedAt = std::chrono::steady_clock::now();

struct Process {
  // The kind of call, the name, the job, the group, the rank and the first number.
  using Series = std::tuple<std::string, std::string, std::string, std::string, int, uint64_t>;

  const std::chrono::steady_clock::time_point started;
  Mutex mu = {};
  uint64_t incarnation ABSL_GUARDED_BY(mu) = 0;  // Drawn when first needed.
  std::map<Series, uint64_t> calls ABSL_GUARDED_BY(mu) = {};
};

// Starts afresh in a forked child, which is another process to the server.
Process& ThisProcess() {
  static Process* process = [] {
    pthread_atfork(nullptr, nullptr,
                   [] { process = new Process{std::chrono::steady_clock::now()}; });
    return new Process{kLoadedAt};
  }();
  return *process;
}

}  // namespace

uint64_t NumberCall(const Member& member, std::string_view kind, std::string_view name,
                    uint64_t first) {
  if (member.world_size == 1) return 0;
  Process& process = ThisProcess();
  const MutexLock lock(process.mu);
  return first + process.calls[{std::string(kind), std::string(name), member.job, member.group,
                                member.rank, first}]++;
}

absl::Status Identify(const Member& member, std::string_view kind, std::string_view name,
                      v1::Member* out) {
  if (member.rank < 0 || member.world_size < 1) {
    return InvalidArgument("there is no rank {} in a world size of {}", member.rank,
                           member.world_size);
  }
  out->set_job(member.job);
  out->set_group(member.group);
  out->set_rank(member.rank);
  out->set_world_size(member.world_size);
  RETURN_IF_ERROR(ValidateMember(*out));
  out->set_call(member.call ? *member.call : NumberCall(member, kind, name));

  Process& process = ThisProcess();
  out->set_age_ms((std::chrono::steady_clock::now() - process.started) /
                  std::chrono::milliseconds(1));
  const MutexLock lock(process.mu);
  if (process.incarnation == 0) process.incarnation = RandomId();
  out->set_incarnation(member.incarnation.value_or(process.incarnation));
  return absl::OkStatus();
}

std::string PartyOf(const v1::Member& member, std::string_view kind) {
  if (member.job().empty()) return fmt::format("{:x}", RandomId());
  return Hex(Sha256(std::string(kind) + member.job()).substr(0, 8));  // A header takes only ASCII.
}

}  // namespace shardkeep::internal
