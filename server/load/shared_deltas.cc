#include "server/load/shared_deltas.h"

#include <algorithm>

#include "common/status.h"
#include "common/strided.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep::server {
namespace {

using SharedAnswer = std::shared_ptr<const DeltaAnswer>;

// The reader's trouble is only that it gets no delta.
absl::Status HeldIsGone() { return absl::AbortedError("the held elements cannot be read"); }

absl::StatusOr<Elements> GatherHeld(const HeldElements& held, PieceSource& source) {
  if (held.parts.size() == 1 && held.parts[0].box.sizes == held.sizes) {
    return source.ElementsOf(held.parts[0].read);
  }
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  const MutableBytes all(buffer.get(), Box::Whole(held.sizes).elements() * held.element_bytes);
  std::ranges::fill(all, std::byte{0});  // A gap must not show what the buffer held before.
  const Strides strides(held.sizes, held.element_bytes);
  for (const HeldElements::Part& part : held.parts) {
    ASSIGN_OR_RETURN(const Elements elements, source.ElementsOf(part.read));
    strides.Scatter(elements.bytes.data(), part.box, all.data());
  }
  return Elements{all, buffer};
}

// As when a frozen layer's piece was reused. Nothing has to be read.
bool IsSameWholePiece(const PieceRead& read, const HeldElements& held) {
  return !read.region && held.parts.size() == 1 && !held.parts[0].read.region &&
         held.parts[0].read.form.digest == read.form.digest;
}

absl::StatusOr<SharedAnswer> FormAnswer(const PieceRead& read, const HeldElements& held,
                                        PieceSource& source) {
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  const MutableBytes room(buffer.get(), read.wanted_bytes);
  PieceForm form{static_cast<uint32_t>(read.wanted_bytes), read.form.digest};
  const auto answer = [&](bool is_delta, Bytes bytes) {
    return std::make_shared<const DeltaAnswer>(
        DeltaAnswer{form, is_delta, std::string(AsText(bytes))});
  };
  if (IsSameWholePiece(read, held)) {
    return answer(true, Delta::Between(held.word_bytes, {}, {}).Encode(room));
  }
  const absl::StatusOr<Elements> before = GatherHeld(held, source);
  if (!before.ok()) return HeldIsGone();
  ASSIGN_OR_RETURN(const Elements after, source.ElementsOf(read));
  if (read.region) form.digest = Digest::Of(after.bytes);
  const Shortest shortest =
      Shortest::Of(Delta::Between(held.word_bytes, before->bytes, after.bytes), after.bytes, room);
  if (shortest.kind == Shortest::Kind::kCompressed) form = form.CompressedTo(shortest.bytes);
  return answer(shortest.kind == Shortest::Kind::kDelta, shortest.bytes);
}

}  // namespace

absl::StatusOr<SharedAnswer> SharedDeltas::Get(const v1::PieceRead& asked, const PieceRead& read,
                                               PieceSource& source, Metrics& metrics) {
  ASSIGN_OR_RETURN(const HeldElements held, HeldElements::Of(asked.held(), read));
  ++metrics.delta_reads;
  const std::string key = source.project() + '/' + asked.SerializeAsString();
  absl::StatusOr<SharedAnswer> answer = answers_.FindOrLoad(
      key,
      [&] {
        ++metrics.deltas_formed;
        return FormAnswer(read, held, source);
      },
      [&](const DeltaAnswer& formed) { return 2 * std::ssize(key) + std::ssize(formed.bytes); });
  return answer.status() == HeldIsGone() ? nullptr : answer;
}

}  // namespace shardkeep::server
