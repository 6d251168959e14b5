#include "client/load/planned_read.h"

#include "common/status.h"
#include "common/strided.h"

namespace shardkeep::internal {

absl::Status PlannedRead::Fill(CallMonitor& monitor,
                               absl::FunctionRef<absl::Status(MutableBytes)> produce) const {
  const Strides strides(target->box.sizes, ElementBytes(target->dtype), target->strides_bytes);
  auto* const tensor = static_cast<std::byte*>(target->data);
  const std::optional<int64_t> dense = target->deliver ? std::nullopt : strides.DenseOffset(region);
  const std::shared_ptr<std::byte[]> scratch = dense ? nullptr : TakeFrameBuffer();
  const MutableBytes bytes(dense ? tensor + *dense : scratch.get(), LengthBytes());
  RETURN_IF_ERROR(produce(bytes));
  if (target->deliver) return monitor.Fatal(target->deliver(region, bytes));
  if (!dense) strides.Scatter(bytes.data(), region, tensor);
  return absl::OkStatus();
}

absl::StatusOr<bool> PlannedRead::Patch(CallMonitor& monitor, const Delta& delta,
                                        const Digest& digest) const {
  const Strides strides(target->box.sizes, ElementBytes(target->dtype), target->strides_bytes);
  bool is_wrong = false;
  const absl::Status filled = Fill(monitor, [&](MutableBytes elements) {
    if (target->deliver) {
      RETURN_IF_ERROR(monitor.Fatal(target->fetch(region, elements)));
    } else if (!strides.DenseOffset(region)) {
      strides.Gather(static_cast<const std::byte*>(target->data), region, elements.data());
    }
    delta.ApplyTo(elements);
    is_wrong = Digest::Of(elements) != digest;
    return is_wrong ? absl::AbortedError("nothing is to be delivered") : absl::OkStatus();
  });
  if (is_wrong) return false;
  RETURN_IF_ERROR(filled);
  return true;
}

}  // namespace shardkeep::internal
