#include "transport/same_host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "common/text.h"
#include "shardkeep/v1/data.pb.h"

namespace shardkeep {
namespace {

constexpr size_t kRandomBytes = 16;
constexpr int kBacklog = 8;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

std::string Random() { return BigEndian(RandomId()) + BigEndian(RandomId()); }

OwnedFd NewSocket() {
  return OwnedFd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// `use` is bind or connect. The prefix keeps a request from naming any other program's socket.
bool AtAddress(const OwnedFd& socket, const std::string& name,
               int (*use)(int, const sockaddr*, socklen_t)) {
  const std::string path = '\0' + ("shardkeep-" + Hex(name));
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(path, address.sun_path);
  return use(socket.number(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + path.size()) == 0;
}

// A secret, with room for one descriptor.
struct Letter {
  std::array<char, kRandomBytes> secret{};
  iovec part{secret.data(), secret.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Mailbox::Mailbox() : name_(Random()), secret_(Random()), listener_(NewSocket()) {
  if (AtAddress(listener_, name_, bind)) listen(listener_.number(), kBacklog);
}

void Mailbox::Describe(v1::Mailbox* out) const {
  out->set_name(name_);
  out->set_secret(secret_);
  out->set_user_id(geteuid());
}

OwnedFd Mailbox::Collect() const {
  for (int i = 0; i <= kBacklog; ++i) {
    const OwnedFd sender(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
    Letter letter;
    if (recvmsg(sender.number(), &letter.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0) continue;
    const cmsghdr* header = CMSG_FIRSTHDR(&letter.message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) continue;
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
    OwnedFd descriptor(number);
    if (std::ranges::equal(letter.secret, secret_)) return descriptor;
  }
  return OwnedFd(-1);
}

bool Post(const v1::Mailbox& mailbox, int descriptor) {
  if (mailbox.name().size() != kRandomBytes || mailbox.secret().size() != kRandomBytes)
    return false;
  const OwnedFd socket = NewSocket();
  ucred listener{};
  socklen_t size = sizeof listener;
  if (!AtAddress(socket, mailbox.name(), connect) ||
      getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &listener, &size) != 0 ||
      listener.uid != mailbox.user_id()) {
    return false;
  }
  Letter letter;
  std::ranges::copy(mailbox.secret(), letter.secret.begin());
  cmsghdr* header = CMSG_FIRSTHDR(&letter.message);
  header->cmsg_len = CMSG_LEN(sizeof descriptor);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  return sendmsg(socket.number(), &letter.message, MSG_NOSIGNAL) > 0;
}

std::optional<Window> Window::Offer(const v1::Mailbox& mailbox, size_t size_bytes) {
  const OwnedFd file(memfd_create("shardkeep-window", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.number(), static_cast<off_t>(size_bytes)) != 0 ||
      fcntl(file.number(), F_ADD_SEALS, kSeals) != 0 || !Post(mailbox, file.number())) {
    return std::nullopt;
  }
  return Map(file, size_bytes);
}

std::optional<Window> Window::Accept(const Mailbox& mailbox, size_t size_bytes) {
  const OwnedFd file = mailbox.Collect();
  struct stat info{};
  if (fstat(file.number(), &info) != 0 || std::cmp_not_equal(info.st_size, size_bytes) ||
      (fcntl(file.number(), F_GET_SEALS) & kSeals) != kSeals) {
    return std::nullopt;
  }
  return Map(file, size_bytes);
}

std::optional<Window> Window::Map(const OwnedFd& file, size_t size_bytes) {
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                      file.number(), 0);
  if (memory == MAP_FAILED) return std::nullopt;
  Window window;
  window.memory_ = {static_cast<std::byte*>(memory),
                    [size_bytes](std::byte* mapped) { munmap(mapped, size_bytes); }};
  window.size_bytes_ = size_bytes;
  return window;
}

}  // namespace shardkeep
