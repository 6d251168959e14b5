// The settings of one profile, from ~/.aws/config and ~/.aws/credentials together.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep::server {

class AwsProfile {
 public:
  // The one that the environment names. A file that cannot be opened counts as empty, and so does a
  // profile that is in neither. Errors never hold a file's text.
  static absl::StatusOr<AwsProfile> Read();

  // Empty if it is not set. A nested setting is such as "s3.addressing_style".
  std::string operator[](const std::string& setting) const;

  // What the environment or the profile gives for a service such as "s3", or else nothing.
  std::string EndpointOf(const std::string& service) const;

  const std::string& name() const { return name_; }
  // Whether the environment gave the name.
  bool is_chosen() const { return is_chosen_; }
  // Why it may not be what its user meant, such as a file that cannot be opened. Empty if nothing
  // suggests that.
  const std::string& doubt() const { return doubt_; }
  // Where it was looked for, for a message.
  const std::string& places() const { return places_; }

 private:
  std::string name_;
  bool is_chosen_ = false;
  std::string doubt_;
  std::string places_;
  std::map<std::string, std::string> settings_;
};

// The domain of AWS's services in a region.
std::string AwsDomainOf(const std::string& region);

}  // namespace shardkeep::server
