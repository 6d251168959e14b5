// The one check that guards every call.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/access/tokens.h"

namespace shardkeep::server {

// Stands for all projects at once. No project has this name.
inline constexpr std::string_view kEveryProject = "";

// Thread-safe.
class Access {
 public:
  // With no file, everyone may do everything.
  static absl::StatusOr<std::unique_ptr<Access>> Open(std::string token_file);
  explicit Access(std::string token_file) : token_file_(std::move(token_file)) {}

  // After a failure the earlier grants stay in force.
  absl::Status Reload();

 private:
  friend class Caller;
  std::shared_ptr<const std::vector<Grant>> grants() const;

  const std::string token_file_;
  mutable Mutex mu_;
  std::shared_ptr<const std::vector<Grant>> grants_ ABSL_GUARDED_BY(mu_);
};

// Whoever made one call. Each check sees the file as it now is, so that a revoked token stops
// working in the middle of a stream too.
class Caller {
 public:
  // `authorization` is the header's value, or empty.
  Caller(const Access& access, std::string_view authorization);

  // UNAUTHENTICATED unless the token is known.
  absl::Status Authenticate() const;
  // Also PERMISSION_DENIED. It says nothing about whether the project exists.
  absl::Status Require(Right right, std::string_view project) const;
  bool MayRead(std::string_view project) const { return Require(Right::kRead, project).ok(); }

 private:
  const Access& access_;
  std::string token_sha256_;  // Empty with no token.
};

}  // namespace shardkeep::server
