#include "server/base/threads.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/parallel.h"

namespace shardkeep::server {

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Next()) task();
    });
  }
}

ThreadPool::~ThreadPool() {
  const MutexLock lock(mu_);
  stopping_ = true;
  changed_.NotifyAll();
}

void ThreadPool::Run(std::function<void()> task) {
  const MutexLock lock(mu_);
  tasks_.push_back(std::move(task));
  changed_.NotifyOne();
}

std::function<void()> ThreadPool::Next() {
  const MutexLock lock(mu_);
  while (tasks_.empty() && !stopping_) changed_.Wait(mu_);
  if (tasks_.empty()) return nullptr;
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

absl::Status RunOverlapped(size_t count, absl::FunctionRef<absl::Status(size_t)> task) {
  constexpr size_t kMostThreads = 48;
  return ParallelFor(count, std::min(count, kMostThreads), task);
}

void StopSignal::Stop() {
  const MutexLock lock(mu_);
  stopped_ = true;
  changed_.NotifyAll();
}

bool StopSignal::Sleep(absl::Duration duration) {
  const Clock& clock = Clock::Real();
  const absl::Time end = clock.Steady() + duration;
  const MutexLock lock(mu_);
  while (!stopped_ && clock.Steady() < end) changed_.WaitFor(mu_, end - clock.Steady());
  return !stopped_;
}

Periodic::Periodic(absl::Duration pause, std::function<void()> task)
    : thread_([this, pause, task = std::move(task)] {
        while (stop_.Sleep(pause)) task();
      }) {}

}  // namespace shardkeep::server
