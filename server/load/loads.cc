#include "server/load/loads.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/base/logging.h"
#include "shardkeep/v1/admin.pb.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep::server {
namespace {

// How far apart the ranks of one load may open it.
constexpr absl::Duration kLoadGroupLife = absl::Minutes(30);
// How far apart the ranks of one attempt usually do.
constexpr absl::Duration kHesitation = absl::Seconds(5);
constexpr int kMaxLoadersShown = 65'536;

}  // namespace

absl::StatusOr<std::unique_ptr<Loads::Reader>> Loads::Open(
    const CheckpointName& name, const v1::OpenLoad& open,
    const std::shared_ptr<const Process>& process, Waker wake) {
  const absl::Time began = clock_.Steady();
  const bool resumes = open.resume_manifest_id() != 0;
  std::optional<v1::Checkpoint> current;
  if (!resumes && open.member().world_size() > 1) {
    ASSIGN_OR_RETURN(current, catalog_.Find(name));
  }
  auto reader = std::make_unique<Reader>(*this);
  {
    const MutexLock lock(mu_);
    RETURN_IF_ERROR(CheckLimit("open loads", groups_.size() + 1, kMaxOpenLoads));
    reader->group_ = resumes ? GroupToResume(name, open, *process)
                             : GroupToOpen(name, open, *process, current ? current->version() : 0);
    if (!reader->group_) {
      hesitant_.push_back(std::move(wake));
      return nullptr;
    }
    Group& group = *reader->group_;
    reader->wake_ = std::move(wake);
    reader->rank_ = static_cast<int>(open.member().rank());
    reader->answer_ = group.answer;
    group.used_at = clock_.Steady();
    group.attendance.Enter(reader->rank_, process, group.used_at);
    group.readers.push_back(reader.get());
  }
  absl::StatusOr<OpenedCheckpoint> opened =
      resumes ? Resume(name, ManifestId{open.resume_manifest_id()}) : Resolve(*reader, name);
  if (!opened.ok()) {
    if (!absl::IsUnavailable(opened.status())) reader->Close();
    return opened.status();
  }
  reader->opened_ = *std::move(opened);
  ++metrics_.loads_opened;
  metrics_.load_open.Observe(clock_.Steady() - began);
  return reader;
}

std::shared_ptr<Loads::Group> Loads::NewGroup(uint64_t id, const CheckpointName& name,
                                              const v1::OpenLoad& open,
                                              Attendance attendance) const {
  const int world_size = static_cast<int>(open.member().world_size());
  // NOLINTNEXTLINE(modernize-make-shared): it cannot name an aggregate's fields.
  return std::shared_ptr<Group>(
      new Group{.id = id,
                .name = name.full(),
                .job = open.member().job(),
                .world_size = world_size,
                .is_shared = world_size > 1 && open.resume_manifest_id() == 0,
                .opened_at = clock_.Steady(),
                .attendance = std::move(attendance)});
}

std::shared_ptr<Loads::Group> Loads::GroupToOpen(const CheckpointName& name,
                                                 const v1::OpenLoad& open, const Process& process,
                                                 uint64_t current_version) {
  const uint64_t id = CallId("load", name.full(), open.member(), RandomId());
  const int rank = static_cast<int>(open.member().rank());
  const int world_size = static_cast<int>(open.member().world_size());
  std::shared_ptr<Group>& group = groups_[id];
  if (!group || group->name != name.full() || group->world_size != world_size) {
    return group = NewGroup(id, name, open, Attendance(world_size));
  }
  const Attendance::Arrival arrival =
      group->attendance.Classify(rank, process, attempts_.restarts());
  if (arrival == Attendance::Arrival::kSuccessor) {
    std::shared_ptr<Group> next =
        NewGroup(id, name, open, group->attendance.ForSuccessor(rank, process));
    if (!group->attendance.Has(rank, process)) {
      next->predecessor = {group->version, group->attendance.Processes(),
                           !next->attendance.empty()};
    }
    return group = std::move(next);
  }
  if (arrival == Attendance::Arrival::kLatecomer && group->version != current_version) {
    if (group->hesitant_until < process.started())
      group->hesitant_until = clock_.Steady() + kHesitation;
    if (clock_.Steady() < group->hesitant_until) return nullptr;
    Log(Level::kWarning, "a late rank gets the older checkpoint that the others of its job got",
        {{"checkpoint", group->name}, {"job", group->job}, {"rank", rank}});
  }
  return group;
}

// A resumed stream has its version already, and names that where its first may have said `latest`.
std::shared_ptr<Loads::Group> Loads::GroupToResume(const CheckpointName& name,
                                                   const v1::OpenLoad& open,
                                                   const Process& process) {
  for (const CheckpointName& asked : {name, name.Latest()}) {
    const auto found = groups_.find(CallId("load", asked.full(), open.member(), RandomId()));
    if (found != groups_.end() &&
        found->second->attendance.Has(static_cast<int>(open.member().rank()), process)) {
      return found->second;
    }
  }
  const uint64_t id = RandomId();
  return groups_[id] =
             NewGroup(id, name, open, Attendance(static_cast<int>(open.member().world_size())));
}

absl::StatusOr<OpenedCheckpoint> Loads::Resume(const CheckpointName& name, ManifestId id) {
  absl::StatusOr<LeasedManifest> leased = contents_.Open(name.project(), id);
  if (!leased.ok()) return Annotate(leased.status(), name.full());
  return OpenedCheckpoint{*std::move(leased), {}};
}

absl::StatusOr<OpenedCheckpoint> Loads::Resolve(Reader& reader, const CheckpointName& name) {
  Answer& answer = *reader.answer_;
  const MutexLock resolving(answer.mu);
  if (answer.opened) return *answer.opened;
  absl::StatusOr<OpenedCheckpoint> opened = contents_.Open(name);
  if (absl::IsUnavailable(opened.status())) return opened;

  const MutexLock lock(mu_);
  Group& group = *reader.group_;
  group.version = opened.ok() ? opened->checkpoint.version() : 0;
  const std::optional<Predecessor> earlier = std::exchange(group.predecessor, std::nullopt);
  if (!earlier || earlier->version == group.version) return *(answer.opened = std::move(opened));
  // Should any of them still be running, what it holds must not be saved with what this load gets.
  for (const auto& process : earlier->processes) attempts_.Retire(*process);
  if (earlier->shares_ranks) {
    opened = Error({Reason::kJobRestarted},
                   "{}: some ranks of job {} were given an older checkpoint, because an earlier "
                   "attempt with that id left its load unfinished; start the job again",
                   name.full(), Quote(group.job));
  }
  return *(answer.opened = std::move(opened));
}

void Loads::Leave(Reader& reader) {
  const MutexLock lock(mu_);
  Group& group = *reader.group_;
  std::erase(group.readers, &reader);
  group.used_at = clock_.Steady();
  group.attendance.Leave(reader.rank_, reader.closed_, group.used_at);
  if (reader.closed_ && reader.opened_.lease) {
    metrics_.load_whole.Observe(group.used_at - group.opened_at);
  }
  if (group.is_shared && !group.attendance.complete()) return;
  group.answer = nullptr;
  if (group.attendance.has_latecomers()) return;  // A successor may have to know of them.
  const auto listed = groups_.find(group.id);
  if (listed != groups_.end() && listed->second == reader.group_) groups_.erase(listed);
}

void Loads::Tick() {
  const MutexLock lock(mu_);
  for (const Waker& wake : std::exchange(hesitant_, {})) wake();
}

void Loads::Expire() {
  const MutexLock lock(mu_);
  std::erase_if(groups_, [oldest = clock_.Steady() - kLoadGroupLife](const auto& it) {
    return it.second->readers.empty() && it.second->used_at < oldest;
  });
}

std::vector<v1::Operation> Loads::Describe() const {
  const MutexLock lock(mu_);
  std::vector<v1::Operation> all;
  for (const auto& [id, group] : groups_) {
    if (group->readers.empty()) continue;
    v1::Operation& out = all.emplace_back();
    out.set_id(id);
    out.set_name(group->name);
    out.set_job(group->job);
    out.set_phase(v1::PHASE_LOADING);
    out.set_world_size(group->world_size);
    out.set_age_ms(absl::ToInt64Milliseconds(clock_.Steady() - group->opened_at));
    out.set_idle_ms(absl::ToInt64Milliseconds(clock_.Steady() - group->used_at));
    std::vector<Reader*> readers = group->readers;
    std::ranges::sort(readers, {}, &Reader::rank_);
    for (const Reader* reader : readers) {
      if (out.ranks_size() == kMaxLoadersShown) break;
      v1::RankProgress& progress = *out.add_ranks();
      progress.set_rank(reader->rank_);
      progress.set_done_bytes(reader->done_bytes_);
      progress.set_total_bytes(reader->wanted_bytes_);
      progress.set_connected(true);
    }
  }
  return all;
}

bool Loads::Abort(uint64_t id) {
  const MutexLock lock(mu_);
  const auto found = groups_.find(id);
  if (found == groups_.end()) return false;
  found->second->aborted = true;
  for (const Reader* reader : found->second->readers) reader->wake_();
  return true;
}

Loads::Reader::~Reader() {
  if (!closed_ && opened_.lease) opened_.lease->Linger();
  if (group_) loads_.Leave(*this);
}

bool Loads::Reader::aborted() const { return group_->aborted; }

void Loads::Reader::Want(int64_t bytes) {
  const MutexLock lock(loads_.mu_);
  // A rank reports each of its loads from 0.
  if (std::exchange(done_bytes_, 0) > 0) wanted_bytes_ = 0;
  wanted_bytes_ += std::min(bytes, INT64_MAX - wanted_bytes_);
}

void Loads::Reader::Progress(int64_t done_bytes) {
  const MutexLock lock(loads_.mu_);
  done_bytes_ = done_bytes;
  group_->used_at = loads_.clock_.Steady();
}

}  // namespace shardkeep::server
