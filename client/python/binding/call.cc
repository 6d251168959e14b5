#include "call.h"

#include <unistd.h>

#include <string>

#include "absl/time/time.h"
#include "shardkeep/error.h"

namespace shardkeep::internal::python {
namespace {

const char* ReasonName(Reason reason) {
  switch (reason) {
    case Reason::kUnspecified:
      return "";
    case Reason::kRanksDisagree:
      return "ranks_disagree";
    case Reason::kBadTiling:
      return "bad_tiling";
    case Reason::kReplicasDiffer:
      return "replicas_differ";
    case Reason::kLimitExceeded:
      return "limit_exceeded";
    case Reason::kRanksMissing:
      return "ranks_missing";
    case Reason::kRanksStalled:
      return "ranks_stalled";
    case Reason::kRankFailed:
      return "rank_failed";
    case Reason::kJobRestarted:
      return "job_restarted";
    case Reason::kOverwriteRace:
      return "overwrite_race";
    case Reason::kPinned:
      return "pinned";
    case Reason::kStateMismatch:
      return "state_mismatch";
    case Reason::kDamaged:
      return "damaged";
    case Reason::kDamagedInTransit:
      return "damaged_in_transit";
    case Reason::kReadOnly:
      return "read_only";
    case Reason::kObjectStore:
      return "object_store";
  }
  return "";  // From a newer server.
}

}  // namespace

void Unwrap(const absl::Status& status) {
  if (status.ok()) return;
  const ErrorInfo info = GetErrorInfo(status);
  // A message may quote bytes that are not UTF-8.
  const nb::object message = nb::bytes(status.message().data(), status.message().size())
                                 .attr("decode")("utf-8", "backslashreplace");
  const nb::object error =
      nb::module_::import_("shardkeep._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()), message,
                               ReasonName(info.reason), info.keys, info.ranks);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

Call::Call(double timeout_seconds, nb::handle on_progress) {
  if (!(timeout_seconds > 0)) {
    Unwrap(absl::InvalidArgumentError("timeout must be a positive number of seconds"));
  }
  options_.timeout = absl::Seconds(timeout_seconds);
  const bool reports = on_progress && !on_progress.is_none();
  const bool gets_signals = gettid() == getpid();
  // What begins that late is a destructor's call on the main thread, and the exit waits for it.
  const bool began_at_exit = IsExiting();
  options_.keep_going = [=, this](int64_t done_bytes) {
    if (IsExiting()) return began_at_exit;
    if (reports || gets_signals) {
      CallBack([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        if (reports) on_progress(done_bytes);
      }).IgnoreError();
    }
    return !has_raised_;
  };
}

absl::Status Call::CallBack(const std::function<void()>& python) {
  absl::Status status;
  const bool ran = RunWithGil([&] {
    try {
      python();
    } catch (const nb::python_error& error) {
      if (!has_raised_.exchange(true)) exception_ = std::current_exception();
      status = absl::AbortedError(nb::repr(error.value()).c_str());
    }
  });
  return ran ? status : absl::CancelledError("the interpreter is exiting");
}

Progress Call::ProgressTo(nb::handle on_progress) {
  if (on_progress.is_none()) return {};
  return [this, on_progress](int64_t done_bytes, int64_t total_bytes) {
    // What it raises ends the call at the next keep_going.
    CallBack([&] { on_progress(done_bytes, total_bytes); }).IgnoreError();
  };
}

absl::Status Call::CopyRegion(nb::handle copy, const Box& region, const std::byte* bytes) {
  return CallBack([&] { copy(region.offsets, region.sizes, reinterpret_cast<uintptr_t>(bytes)); });
}

}  // namespace shardkeep::internal::python
