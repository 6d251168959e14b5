#include "server/load/reply_payload.h"

#include <utility>

namespace shardkeep::server {
namespace {

constexpr int kMaxFilesInReply = 16;

}  // namespace

MutableBytes ReplyPayload::Room(size_t bytes) {
  if (room_ == nullptr) {
    const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
    room_ = buffer.get();
    owners_.push_back(buffer);
  }
  return {room_, bytes};
}

void ReplyPayload::AddFromRoom(size_t bytes) {
  if (!parts_.empty() && !EndsInFile() && std::to_address(parts_.back().end()) == room_) {
    parts_.back() = {parts_.back().data(), parts_.back().size() + bytes};
  } else {
    parts_.emplace_back(room_, bytes);
  }
  room_ += bytes;
}

void ReplyPayload::Add(Bytes bytes, std::shared_ptr<const void> owner) {
  parts_.push_back(bytes);
  owners_.push_back(std::move(owner));
}

bool ReplyPayload::AddFromFile(const std::shared_ptr<const ReadableFile>& file,
                               int64_t offset_bytes, size_t bytes) {
  const int64_t end_bytes = offset_bytes + static_cast<int64_t>(bytes);
  if (file->descriptor() < 0 || end_bytes > file->size_bytes()) return false;
  const bool is_same_file = !files_.empty() && files_.back().descriptor == file->descriptor();
  if (is_same_file && EndsInFile() &&
      std::cmp_equal(files_.back().length_bytes, offset_bytes - files_.back().offset_bytes)) {
    files_.back().length_bytes += bytes;
    return true;
  }
  if (!is_same_file) {
    if (open_files_ == kMaxFilesInReply) return false;
    ++open_files_;
    owners_.push_back(file);
  }
  files_.push_back({file->descriptor(), offset_bytes, bytes, parts_.size()});
  return true;
}

Outbound ReplyPayload::After(const google::protobuf::MessageLite& message) && {
  Outbound reply =
      Encode(message, std::move(parts_), std::make_shared<decltype(owners_)>(std::move(owners_)));
  reply.files = std::move(files_);
  return reply;
}

}  // namespace shardkeep::server
