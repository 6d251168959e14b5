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

// A digest that lies makes the reader's check fail, and no more.
std::string SavedKey(std::string_view project, const PieceForm& before, const PieceForm& after) {
  return fmt::format("/{}/{}{}", project, before.digest.encoded(), after.digest.encoded());
}

// `delta` is that of the whole piece, if it is known.
absl::StatusOr<SharedAnswer> FormAnswer(const PieceRead& read, const HeldElements& held,
                                        std::optional<Delta> delta, PieceSource& source) {
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(read.wanted_bytes);
  const MutableBytes room(buffer.get(), read.wanted_bytes);
  PieceForm form{static_cast<uint32_t>(read.wanted_bytes), read.form.digest};
  const auto answer = [&](bool is_delta, Bytes bytes) {
    return std::make_shared<const DeltaAnswer>(
        DeltaAnswer{form, is_delta, std::string(AsText(bytes))});
  };
  if (delta && !read.region) {  // Nothing has to be read.
    if (const Bytes encoded = delta->Encode(room); !encoded.empty()) return answer(true, encoded);
  }
  const absl::StatusOr<Elements> before = delta ? Elements() : GatherHeld(held, source);
  if (!before.ok()) return HeldIsGone();
  ASSIGN_OR_RETURN(const Elements after, source.ElementsOf(read));
  if (read.region) form.digest = Digest::Of(after.bytes);
  if (!delta) {
    delta = Delta::Between(held.word_bytes, before->bytes, after.bytes);
  } else if (read.region) {
    delta = delta->Within(read.piece_sizes, read.element_bytes, *read.region);
  }
  const Shortest shortest = Shortest::Of(*delta, after.bytes, room);
  if (shortest.kind == Shortest::Kind::kCompressed) form = form.CompressedTo(shortest.bytes);
  return answer(shortest.kind == Shortest::Kind::kDelta, shortest.bytes);
}

}  // namespace

void SharedDeltas::NoteSaved(std::string_view project, const PieceForm& before,
                             const PieceForm& after, Bytes delta) {
  // Where much has changed, comparing the pieces again is quicker than picking out a part.
  if (delta.size() > after.decoded_bytes / 32) return;
  answers_.Insert(
      SavedKey(project, before, after),
      std::make_shared<const DeltaAnswer>(DeltaAnswer{after, true, std::string(AsText(delta))}),
      std::ssize(delta));
}

std::optional<Delta> SharedDeltas::FindSaved(std::string_view project, const PieceRead& read,
                                             const HeldElements& held) {
  if (held.parts.size() != 1) return std::nullopt;
  const PieceRead& old = held.parts[0].read;
  if (old.region != read.region || old.piece_sizes != read.piece_sizes) return std::nullopt;
  std::optional<Delta> delta;
  if (old.form.digest == read.form.digest) {  // As when a frozen layer's piece was reused.
    delta = Delta::Between(held.word_bytes, {}, {});
  } else if (const SharedAnswer saved = answers_.Find(SavedKey(project, old.form, read.form))) {
    delta = Delta::Decode(AsBytes(saved->bytes), read.form.decoded_bytes);
  }
  if (delta && read.region && read.element_bytes % delta->word_bytes() != 0) return std::nullopt;
  return delta;
}

absl::StatusOr<SharedAnswer> SharedDeltas::Get(const v1::PieceRead& asked, const PieceRead& read,
                                               PieceSource& source, Metrics& metrics) {
  ASSIGN_OR_RETURN(const HeldElements held, HeldElements::Of(asked.held(), read));
  ++metrics.delta_reads;
  const std::string key = source.project() + '/' + asked.SerializeAsString();
  absl::StatusOr<SharedAnswer> answer = answers_.FindOrLoad(
      key,
      [&] {
        ++metrics.deltas_formed;
        return FormAnswer(read, held, FindSaved(source.project(), read, held), source);
      },
      [&](const DeltaAnswer& formed) { return 2 * std::ssize(key) + std::ssize(formed.bytes); });
  return answer.status() == HeldIsGone() ? nullptr : answer;
}

}  // namespace shardkeep::server
