#include "server/load/attendance.h"

#include <algorithm>

namespace shardkeep::server {

Attendance::Arrival Attendance::Classify(int rank, const Process& process, uint64_t restarts) {
  if (std::exchange(restarts_seen_, restarts) != restarts) {
    has_retired_ =
        std::ranges::any_of(ranks_, [](const auto& it) { return it.second.process->retired(); });
  }
  if (complete() || has_retired_) return Arrival::kSuccessor;
  if (Has(rank, process)) return Arrival::kFellow;
  const auto broke_earlier = [&](const auto& it) { return it.second < process.started(); };
  if (ranks_.contains(rank) || std::ranges::any_of(broken_at_, broke_earlier))
    return Arrival::kSuccessor;
  return IsLate(process) ? Arrival::kLatecomer : Arrival::kFellow;
}

Attendance Attendance::ForSuccessor(int rank, const Process& process) const {
  Attendance next(world_size_);
  if (Has(rank, process)) return next;
  for (const auto& [number, each] : ranks_) {
    if (number == rank || each.process->retired() || each.process->started() <= gap_ ||
        (each.streams == 0 && each.left_at < process.started())) {
      continue;
    }
    next.ranks_[number] = {each.process, each.left_at, /*streams=*/0, /*finished=*/true};
    ++next.finished_;
  }
  return next;
}

bool Attendance::IsLate(const Process& process) const {
  return streams_ == 0 && process.started() > left_at_;
}

void Attendance::Enter(int rank, std::shared_ptr<const Process> process, absl::Time now) {
  if (IsLate(*process)) gap_ = left_at_;
  ++ranks_.try_emplace(rank, Rank{std::move(process), now}).first->second.streams;
  ++streams_;
  broken_at_.erase(rank);
}

void Attendance::Leave(int rank, bool finished, absl::Time now) {
  Rank& leaving = ranks_.at(rank);
  --streams_;
  left_at_ = leaving.left_at = now;
  if (finished && !std::exchange(leaving.finished, true)) ++finished_;
  if (--leaving.streams == 0 && !leaving.finished) broken_at_[rank] = now;
}

bool Attendance::Has(int rank, const Process& process) const {
  const auto found = ranks_.find(rank);
  return found != ranks_.end() && found->second.process.get() == &process;
}

std::vector<std::shared_ptr<const Process>> Attendance::Processes() const {
  std::vector<std::shared_ptr<const Process>> processes;
  processes.reserve(ranks_.size());
  for (const auto& [number, rank] : ranks_) processes.push_back(rank.process);
  return processes;
}

}  // namespace shardkeep::server
