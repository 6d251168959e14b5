// The services and programs that issue temporary credentials.
//
// UNAVAILABLE means that asking again may help. Errors never hold a secret.
#pragma once

#include <string>

#include "server/bucket/credentials.h"

namespace shardkeep::server {

absl::StatusOr<Credentials> AssumeRoleWithWebIdentity(Http& http, const std::string& sts_url,
                                                      const std::string& token_file);

// For ECS and EKS Pod Identity. The URL is empty unless the environment has one.
std::string ContainerCredentialsUrl();
absl::StatusOr<Credentials> AskContainerAgent(Http& http, const std::string& url);

// EC2's, by IMDSv2 alone.
absl::StatusOr<Credentials> AskInstanceMetadata(Http& http);

// A bearer token for the service account of a GKE workload or a Compute Engine machine.
absl::StatusOr<Credentials> AskGoogleMetadata(Http& http);

// Runs a profile's credential_process in the shell.
absl::StatusOr<Credentials> RunCredentialProcess(const std::string& command);

}  // namespace shardkeep::server
