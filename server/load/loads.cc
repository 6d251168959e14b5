#include "server/load/loads.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"
#include "shardkeep/v1/admin.pb.h"
#include "shardkeep/v1/planning.pb.h"

namespace shardkeep {
namespace {

// How far apart the ranks of one load may open it.
constexpr absl::Duration kGroupLife = absl::Minutes(30);
constexpr int kMaxRanksShown = 65'536;

}  // namespace

absl::StatusOr<std::unique_ptr<Loads::Reader>> Loads::Open(
    const CheckpointName& name, const v1::OpenLoad& open,
    const std::shared_ptr<const Process>& process, Waker wake) {
  const absl::Time began = clock_.Steady();
  auto reader = std::make_unique<Reader>(*this);
  reader->wake_ = std::move(wake);
  {
    const MutexLock lock(mu_);
    RETURN_IF_ERROR(CheckLimit("open loads", groups_.size() + 1, kMaxOpenLoads));
  }
  reader->group_ = GroupFor(name, open, process);
  {
    const MutexLock lock(mu_);
    reader->rank_ = static_cast<int>(open.member().rank());
    reader->group_->readers.push_back(reader.get());
  }
  absl::StatusOr<OpenedCheckpoint> opened = Resolve(*reader->group_, name, open);
  if (!opened.ok()) {
    reader->Close();
    return opened.status();
  }
  reader->opened_ = *std::move(opened);
  ++metrics_.loads_opened;
  metrics_.load_open.Observe(clock_.Steady() - began);
  return reader;
}

std::shared_ptr<Loads::Group> Loads::GroupFor(const CheckpointName& name, const v1::OpenLoad& open,
                                              const std::shared_ptr<const Process>& process) {
  const v1::Member& member = open.member();
  const int rank = static_cast<int>(member.rank());
  // A resumed stream has its version already, and so needs no agreement.
  const uint64_t id =
      open.resume_manifest_id() != 0 ? RandomId() : CallId("load", name.full(), member, RandomId());
  std::shared_ptr<Group> earlier;  // Freed after the lock is released.
  const MutexLock lock(mu_);
  std::shared_ptr<Group>& group = groups_[id];
  // A restarted job counts its calls from 0 again, and must not get the earlier attempt's answer.
  const auto is_retired = [](const auto& asker) { return asker.second->retired(); };
  if (group && (group->name != name.full() || std::ranges::all_of(group->askers, is_retired))) {
    earlier = std::exchange(group, nullptr);
  }
  if (!group) {
    group = std::make_shared<Group>();
    group->id = id;
    group->name = name.full();
    group->job = member.job();
    group->world_size = static_cast<int>(member.world_size());
    group->awaited = open.resume_manifest_id() != 0 ? 1 : group->world_size;
    group->opened_at = clock_.Steady();
  }
  group->askers[rank] = process;
  group->used_at = clock_.Steady();
  return group;
}

absl::StatusOr<OpenedCheckpoint> Loads::Resolve(Group& group, const CheckpointName& name,
                                                const v1::OpenLoad& open) {
  if (open.resume_manifest_id() != 0) {
    absl::StatusOr<LeasedManifest> leased =
        contents_.Open(name.project(), ManifestId{open.resume_manifest_id()});
    if (!leased.ok()) return Annotate(leased.status(), name.full());
    return OpenedCheckpoint{*std::move(leased), {}};
  }
  const MutexLock lock(group.resolving);
  if (!group.resolved || absl::IsUnavailable(group.resolved->status())) {
    group.resolved = contents_.Open(name);
  }
  return *group.resolved;
}

void Loads::Leave(Reader& reader) {
  const MutexLock lock(mu_);
  Group& group = *reader.group_;
  std::erase(group.readers, &reader);
  group.used_at = clock_.Steady();
  if (reader.closed_) group.finished.insert(reader.rank_);
  if (reader.closed_ && reader.opened_.lease) {
    metrics_.load_whole.Observe(group.used_at - group.opened_at);
  }
  // Nobody can ask for a group of one again.
  if (group.awaited > 1 && std::ssize(group.finished) < group.awaited) return;
  // A process younger than the load may be of the job's next attempt, whose other ranks are to
  // come.
  const auto is_newer = [&](const auto& asker) {
    return asker.second->started() > group.opened_at;
  };
  if (group.awaited > 1 && std::ranges::any_of(group.askers, is_newer)) return;
  const auto listed = groups_.find(group.id);
  if (listed != groups_.end() && listed->second == reader.group_) groups_.erase(listed);
}

void Loads::Tick() {
  const MutexLock lock(mu_);
  std::erase_if(groups_, [oldest = clock_.Steady() - kGroupLife](const auto& it) {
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
      if (out.ranks_size() == kMaxRanksShown) break;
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

}  // namespace shardkeep
