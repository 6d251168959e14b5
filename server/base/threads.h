// The kinds of thread that the server runs. Each is joined by its owner.
#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/mutex.h"

namespace shardkeep::server {

// Asks for a waiting call to be looked at again. It never blocks, and may outlive the call.
using Waker = std::function<void()>;

// Runs tasks in order of arrival. The destructor runs those still queued.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  void Run(std::function<void()> task);

 private:
  std::function<void()> Next();

  Mutex mu_;
  CondVar changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<std::jthread> threads_;
};

// Runs `task` for each number below `count`, dozens at a time, and returns the first failure. It is
// for tasks that spend their time waiting, as on an object store.
absl::Status RunOverlapped(size_t count, absl::FunctionRef<absl::Status(size_t)> task);

// Lets one thread ask others to stop, and cut their sleeps short.
class StopSignal {
 public:
  void Stop();
  // Returns false, at once, if stopped.
  bool Sleep(absl::Duration duration);

 private:
  Mutex mu_;
  CondVar changed_;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
};

// Runs a task again and again, with a pause before each run.
class Periodic {
 public:
  Periodic(absl::Duration pause, std::function<void()> task);
  ~Periodic() { stop_.Stop(); }

 private:
  StopSignal stop_;
  std::jthread thread_;
};

}  // namespace shardkeep::server
