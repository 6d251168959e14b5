#include "transport/frame.h"

#include <google/protobuf/message_lite.h>

#include <algorithm>
#include <optional>

#include "common/digest.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// Protobuf's wire types.
constexpr uint64_t kVarint = 0;
constexpr uint64_t kFixed64 = 1;
constexpr uint64_t kLengthDelimited = 2;
constexpr uint64_t kFixed32 = 5;

constexpr uint64_t kPayloadTag = kPayloadField << 3 | kLengthDelimited;

void AppendVarint(uint64_t number, std::string* out) {
  for (; number >= 0x80; number >>= 7) out->push_back(static_cast<char>(number | 0x80));
  out->push_back(static_cast<char>(number));
}

std::optional<uint64_t> ReadVarint(SliceReader& reader) {
  uint64_t number = 0;
  for (int shift = 0; shift < 64 && reader.remaining() > 0; shift += 7) {
    std::byte byte{};
    reader.CopyTo({&byte, 1});
    number |= (std::to_integer<uint64_t>(byte) & 0x7f) << shift;
    if (std::to_integer<int>(byte) < 0x80) return number;
  }
  return std::nullopt;
}

// Moves one field from `reader` to `payload` if it is the payload, and to `head` otherwise.
bool SortField(SliceReader& reader, std::string* head, std::vector<Bytes>* payload) {
  const std::optional<uint64_t> tag = ReadVarint(reader);
  if (!tag) return false;
  const uint64_t type = *tag & 7;
  std::optional<uint64_t> number;
  if (type == kVarint || type == kLengthDelimited) {
    number = ReadVarint(reader);
    if (!number) return false;
  } else if (type != kFixed64 && type != kFixed32) {
    return false;
  }
  uint64_t length = type == kLengthDelimited ? number.value_or(0) : 0;
  if (type == kFixed64) length = 8;
  if (type == kFixed32) length = 4;
  if (length > reader.remaining()) return false;

  if (*tag == kPayloadTag) {
    payload->clear();  // As in protobuf, the last occurrence wins.
    reader.Consume(length, [&](Bytes part) { payload->push_back(part); });
  } else {
    AppendVarint(*tag, head);
    if (number) AppendVarint(*number, head);
    reader.Consume(length, [&](Bytes part) { head->append(AsText(part)); });
  }
  return true;
}

size_t TotalBytes(const std::vector<Bytes>& slices) {
  size_t total = 0;
  for (const Bytes slice : slices) total += slice.size();
  return total;
}

}  // namespace

std::string FieldHead(uint64_t field, size_t length_bytes) {
  std::string head;
  AppendVarint(field << 3 | kLengthDelimited, &head);
  AppendVarint(length_bytes, &head);
  return head;
}

Outbound Encode(const google::protobuf::MessageLite& message, std::vector<Bytes> payload,
                std::shared_ptr<const void> owner) {
  return {message.SerializeAsString(), std::move(payload), std::move(owner)};
}

size_t Outbound::PayloadBytes() const {
  size_t bytes = TotalBytes(payload);
  for (const FileRange& range : files) bytes += range.length_bytes;
  return bytes;
}

std::string Outbound::PayloadTag() const {
  return payload.empty() ? "" : FieldHead(kPayloadField, PayloadBytes());
}

SliceReader::SliceReader(std::vector<Bytes> slices)
    : slices_(std::move(slices)), remaining_(TotalBytes(slices_)) {}

Bytes SliceReader::Next(size_t max_bytes) {
  CHECK(max_bytes <= remaining_);
  while (slices_[next_].empty()) ++next_;
  Bytes& slice = slices_[next_];
  const Bytes part = slice.first(std::min(max_bytes, slice.size()));
  slice = slice.subspan(part.size());
  remaining_ -= part.size();
  return part;
}

void SliceReader::CopyTo(MutableBytes out) {
  std::byte* to = out.data();
  Consume(out.size(), [&](Bytes part) { to = CopyBytes(part, to); });
}

absl::Status PayloadReader::CopyTo(MutableBytes out, Hasher* hasher) {
  CHECK(out.size() <= remaining());
  while (!out.empty()) {
    MutableBytes part = out.first(std::min(out.size(), kHashedAtOnceBytes));
    if (inflow_ != nullptr) {
      ASSIGN_OR_RETURN(const size_t received_bytes, inflow_->ReceiveSome(part));
      part = part.first(received_bytes);
    } else {
      slices_.CopyTo(part);
    }
    if (hasher != nullptr) hasher->Add(part);
    out = out.subspan(part.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<PayloadReader> Decode(const Inbound& frame, google::protobuf::MessageLite* message) {
  SliceReader reader(frame.slices);
  std::string head;
  std::vector<Bytes> payload;
  bool sound = true;
  while (sound && reader.remaining() > 0) sound = SortField(reader, &head, &payload);
  if (!sound || !message->ParseFromString(head)) {
    return InvalidArgument("a {} is malformed, or has text that is not UTF-8",
                           message->GetTypeName());
  }
  return frame.inflow != nullptr ? PayloadReader(*frame.inflow) : PayloadReader(std::move(payload));
}

}  // namespace shardkeep
