#include "server/access/access.h"

#include <openssl/crypto.h>

#include "absl/strings/match.h"
#include "common/digest.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/credentials.h"

namespace shardkeep::server {

absl::StatusOr<std::unique_ptr<Access>> Access::Open(std::string token_file) {
  auto access = std::make_unique<Access>(std::move(token_file));
  RETURN_IF_ERROR(access->Reload());
  return access;
}

absl::Status Access::Reload() {
  if (token_file_.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(token_file_));
  absl::StatusOr<std::vector<Grant>> grants = ParseTokenFile(text);
  if (!grants.ok()) return Annotate(grants.status(), Quote(token_file_));
  const MutexLock lock(mu_);
  grants_ = std::make_shared<const std::vector<Grant>>(*std::move(grants));
  return absl::OkStatus();
}

std::shared_ptr<const std::vector<Grant>> Access::grants() const {
  const MutexLock lock(mu_);
  return grants_;
}

Caller::Caller(const Access& access, std::string_view authorization) : access_(access) {
  constexpr absl::string_view kScheme = "bearer ";
  if (absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, kScheme)) {
    token_sha256_ = Sha256(authorization.substr(kScheme.size()));
  }
}

absl::Status Caller::Authenticate() const {
  const absl::Status status = Require(Right::kRead, kEveryProject);
  return absl::IsUnauthenticated(status) ? status : absl::OkStatus();
}

absl::Status Caller::Require(Right right, std::string_view project) const {
  if (access_.token_file_.empty()) return absl::OkStatus();
  if (token_sha256_.empty()) {
    return absl::UnauthenticatedError("the server needs a token; set SHARDKEEP_TOKEN");
  }
  const std::shared_ptr<const std::vector<Grant>> grants = access_.grants();
  const Grant* known = nullptr;
  bool allowed = false;
  for (const Grant& grant : *grants) {
    if (CRYPTO_memcmp(grant.token_sha256.data(), token_sha256_.data(), token_sha256_.size()) != 0) {
      continue;
    }
    known = &grant;
    allowed |= grant.right >= right && (grant.projects.empty() || grant.projects.contains(project));
  }
  if (known == nullptr) return absl::UnauthenticatedError("the server does not know this token");
  if (allowed) return absl::OkStatus();
  return Error(absl::StatusCode::kPermissionDenied, "token {} has no {} right on {}",
               Quote(known->name), RightName(right),
               project.empty() ? "every project" : "project " + Quote(project));
}

}  // namespace shardkeep::server
