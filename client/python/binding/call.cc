#include "call.h"

#include <string>

#include "absl/time/time.h"
#include "shardkeep/error.h"

namespace shardkeep::python {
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
  options_.keep_going = [this, on_progress](int64_t done_bytes) {
    bool raised_earlier = false;
    const auto check = [&] {
      raised_earlier = exception_ != nullptr;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (on_progress && !on_progress.is_none()) on_progress(done_bytes);
    };
    return CallBack(check).ok() && !raised_earlier;
  };
}

absl::Status Call::CallBack(const std::function<void()>& python) {
  const nb::gil_scoped_acquire acquire;
  try {
    python();
    return absl::OkStatus();
  } catch (const nb::python_error& error) {
    if (!exception_) exception_ = std::current_exception();
    return absl::AbortedError(nb::repr(error.value()).c_str());
  }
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

}  // namespace shardkeep::python
