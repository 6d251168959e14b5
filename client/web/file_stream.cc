#include "client/web/file_stream.h"

#include <algorithm>

#include "common/status.h"

namespace shardkeep::internal::web {
namespace {

// What one portion of every stream adds up to, unless that would make them smaller than a piece.
constexpr int64_t kAllPortionsBytes = 64 * kMiB;
constexpr int64_t kMaxPortionBytes = 16 * kMiB;

std::atomic<int64_t> open_streams = 0;

CallOptions Until(const std::atomic<bool>& stop, CallOptions call) {
  call.keep_going = [&stop, outer = std::move(call.keep_going)](int64_t done_bytes) {
    return !stop && (!outer || outer(done_bytes));
  };
  return call;
}

}  // namespace

FileStream::FileStream(std::unique_ptr<Checkpoint> checkpoint, Output file, ByteRange range,
                       const CallOptions& call)
    : checkpoint_(std::move(checkpoint)),
      file_(std::move(file)),
      reader_(*checkpoint_, Until(is_closing_, call)),
      cursor_(file_.slices, std::max<int64_t>(range.offset - std::ssize(file_.text), 0)),
      unloaded_bytes_(range.bytes) {
  ++open_streams;
  if (range.offset < std::ssize(file_.text)) {
    ready_ = AsBytes(std::string_view(file_.text).substr(range.offset, range.bytes));
    unloaded_bytes_ -= std::ssize(ready_);
  }
  LoadAhead();
}

FileStream::~FileStream() {
  is_closing_ = true;
  if (ahead_.valid()) ahead_.wait();
  --open_streams;
}

absl::StatusOr<size_t> FileStream::Read(MutableBytes out) {
  if (ready_.empty()) {
    CHECK(ahead_.valid());
    ASSIGN_OR_RETURN(ready_, ahead_.get());
    LoadAhead();
  }
  const size_t bytes = std::min(out.size(), ready_.size());
  CopyBytes(ready_.first(bytes), out.data());
  ready_ = ready_.subspan(bytes);
  return bytes;
}

void FileStream::LoadAhead() {
  if (unloaded_bytes_ == 0) return;
  ahead_ = std::async(std::launch::async, &FileStream::LoadPortion, this,
                      std::ref(buffers_[portions_++ % buffers_.size()]));
}

absl::StatusOr<Bytes> FileStream::LoadPortion(std::vector<std::byte>& buffer) {
  const int64_t share = std::clamp(kAllPortionsBytes / open_streams, kPieceBytes, kMaxPortionBytes);
  const int64_t wanted_bytes = std::min(share, lead_bytes_ + unloaded_bytes_);
  const std::vector<Slice> portion = cursor_.Next(wanted_bytes);
  const int64_t bytes = BytesOf(portion);
  if (std::ssize(buffer) < bytes || std::ssize(buffer) >= 2 * share) {
    buffer = std::vector<std::byte>(std::max(bytes, wanted_bytes));
  }
  RETURN_IF_ERROR(reader_.LoadInto(portion, MutableBytes(buffer).first(bytes)));
  const int64_t lead_bytes = std::exchange(lead_bytes_, 0);
  const int64_t used_bytes = std::min(bytes - lead_bytes, unloaded_bytes_);
  unloaded_bytes_ -= used_bytes;
  return Bytes(buffer).subspan(lead_bytes, used_bytes);
}

}  // namespace shardkeep::internal::web
