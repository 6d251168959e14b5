#include "transport/socket.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <algorithm>
#include <system_error>

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// Small enough to stay in the CPU's cache from being read, through being encrypted, to being sent.
constexpr size_t kCopiedAtOnceBytes = 128 * kKiB;
// sendfile ends a packet, which costs more than it does to copy fewer bytes than this.
constexpr size_t kLeastSentFromFileBytes = 32 * kKiB;

bool MustWait() { return errno == EAGAIN || errno == EINTR; }

absl::Status Broke() {
  return Error(absl::StatusCode::kUnavailable, "the connection broke: {}",
               std::generic_category().message(errno));
}

// Has OpenSSL append its records to a string. So it never has to wait, many records share one
// system call, and none raises SIGPIPE.
BIO* AppenderTo(std::string& text) {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "appender");
    BIO_meth_set_write(made, [](BIO* bio, const char* data, int bytes) {
      static_cast<std::string*>(BIO_get_data(bio))->append(data, bytes);
      return bytes;
    });
    BIO_meth_set_ctrl(made, [](BIO*, int command, long, void*) -> long {
      return command == BIO_CTRL_FLUSH ? 1 : 0;
    });
    return made;
  }();
  BIO* bio = BIO_new(method);
  BIO_set_data(bio, &text);
  BIO_set_init(bio, 1);
  return bio;
}

}  // namespace

Socket::Socket(OwnedFd connection, TlsSession tls)
    : connection_(std::move(connection)), tls_(std::move(tls)) {
  if (tls_) SSL_set_bio(tls_.get(), BIO_new_socket(descriptor(), BIO_NOCLOSE), AppenderTo(outbox_));
}

absl::StatusOr<bool> Socket::Handshake() {
  if (!tls_) return true;
  ERR_clear_error();
  const int result = SSL_do_handshake(tls_.get());
  if (result == 1 || SSL_get_error(tls_.get(), result) == SSL_ERROR_WANT_READ) return result == 1;
  return TlsError();
}

absl::StatusOr<size_t> Socket::ReceiveRaw(MutableBytes out) const {
  const ssize_t got = recv(descriptor(), out.data(), out.size(), 0);
  if (got == 0) return absl::UnavailableError("the connection was closed");
  if (got < 0 && !MustWait()) return Broke();
  return std::max<ssize_t>(got, 0);
}

absl::StatusOr<size_t> Socket::Receive(MutableBytes out) {
  if (tls_) {
    size_t got = 0;
    if (ERR_peek_error() != 0) ERR_clear_error();
    const int result = SSL_read_ex(tls_.get(), out.data(), out.size(), &got);
    if (result == 1 || SSL_get_error(tls_.get(), result) == SSL_ERROR_WANT_READ) return got;
    return TlsError();
  }
  if (unread_.empty()) {
    if (out.size() >= inbox_.size()) return ReceiveRaw(out);
    ASSIGN_OR_RETURN(const size_t got, ReceiveRaw(inbox_));
    unread_ = std::span(inbox_).first(got);
  }
  const size_t count = std::min(out.size(), unread_.size());
  CopyBytes(std::exchange(unread_, unread_.subspan(count)).first(count), out.data());
  return count;
}

absl::StatusOr<size_t> Socket::SendRaw(Bytes bytes, bool more) const {
  const ssize_t sent =
      send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL | (more ? MSG_MORE : 0));
  if (sent < 0 && !MustWait()) return Broke();
  return std::max<ssize_t>(sent, 0);
}

absl::Status Socket::Post(Bytes bytes) {
  if (!tls_) {
    outbox_ += AsText(bytes);
    return absl::OkStatus();
  }
  size_t taken = 0;
  const int result = SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &taken);
  return result == 1 ? absl::OkStatus() : TlsError();
}

absl::StatusOr<bool> Socket::Flush() { return Flush(/*more=*/false); }

absl::StatusOr<bool> Socket::Flush(bool more) {
  if (outbox_.empty()) return true;
  ASSIGN_OR_RETURN(const size_t sent, SendRaw(AsBytes(outbox_).subspan(flushed_bytes_), more));
  flushed_bytes_ += sent;
  if (flushed_bytes_ < outbox_.size()) return false;
  outbox_.clear();
  flushed_bytes_ = 0;
  return true;
}

absl::StatusOr<size_t> Socket::Send(Bytes bytes, bool more) {
  if (!tls_ || outbox_.size() >= kCopiedAtOnceBytes) {
    ASSIGN_OR_RETURN(const bool flushed, Flush(/*more=*/true));
    if (!flushed) return 0;
  }
  if (!tls_) return SendRaw(bytes, more);
  bytes = bytes.first(std::min(bytes.size(), kCopiedAtOnceBytes));
  RETURN_IF_ERROR(Post(bytes));
  return bytes.size();
}

absl::StatusOr<size_t> Socket::Send(const FileRange& range) {
  const bool copies = tls_ || range.length_bytes < kLeastSentFromFileBytes;
  if (!copies || outbox_.size() >= kCopiedAtOnceBytes) {
    ASSIGN_OR_RETURN(const bool flushed, Flush(/*more=*/true));
    if (!flushed) return 0;
  }
  if (!copies) {
    off_t offset = range.offset_bytes;
    const ssize_t sent = sendfile(descriptor(), range.descriptor, &offset, range.length_bytes);
    if (sent > 0 || (sent < 0 && MustWait())) return std::max<ssize_t>(sent, 0);
    // Either the file or the connection is at fault, and what follows finds out which.
  }
  const std::shared_ptr<std::byte[]> buffer = TakeFrameBuffer();
  const MutableBytes part(buffer.get(), std::min(range.length_bytes, kCopiedAtOnceBytes));
  const ssize_t got = pread(range.descriptor, part.data(), part.size(), range.offset_bytes);
  std::ranges::fill(part.subspan(std::max<ssize_t>(got, 0)), std::byte{});
  RETURN_IF_ERROR(Post(part));
  return part.size();
}

void Socket::Rest() { outbox_.shrink_to_fit(); }

void Socket::Cut() const { shutdown(descriptor(), SHUT_RDWR); }

}  // namespace shardkeep
