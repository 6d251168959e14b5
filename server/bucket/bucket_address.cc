#include "server/bucket/bucket_address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/home.h"
#include "common/status.h"
#include "common/text.h"
#include "server/bucket/aws_profile.h"
#include "server/bucket/http.h"

namespace shardkeep::server {
namespace {

// Keys may have 1,024 bytes, and the longest name takes 71.
constexpr size_t kMaxPrefixBytes = 900;

// Whether it can be part of a host's name, or of a path, as it is.
bool IsPlain(absl::string_view component) {
  return !component.empty() && component != "." && component != ".." &&
         std::ranges::all_of(component, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
         });
}

absl::Status SetEndpoint(const std::string& endpoint, BucketAddress& address) {
  absl::string_view rest = absl::StripSuffix(endpoint, "/");
  address.scheme = endpoint.starts_with("http://") ? "http://" : "https://";
  if (!absl::ConsumePrefix(&rest, address.scheme)) {
    return InvalidArgument("the endpoint {} must begin with https:// or http://", Quote(endpoint));
  }
  address.host = std::string(rest.substr(0, rest.find('/')));
  address.root = std::string(rest.substr(address.host.size())) + "/";
  if (address.host.empty() || !std::ranges::all_of(rest, absl::ascii_isgraph) ||
      rest.find_first_of("@?#") != absl::string_view::npos) {
    return InvalidArgument("an endpoint is a scheme, a host, and perhaps a port and a path");
  }
  // The Host header is signed, and proxies leave a default port out of it.
  address.host =
      std::string(absl::StripSuffix(address.host, address.scheme == "http://" ? ":80" : ":443"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BucketAddress> BucketAddress::Resolve(const BucketOptions& options) {
  BucketAddress address;
  absl::string_view path = absl::StripSuffix(options.url, "/");
  address.is_google = absl::ConsumePrefix(&path, "gs://");
  const bool has_scheme = address.is_google || absl::ConsumePrefix(&path, "s3://");
  const std::string name(path.substr(0, path.find('/')));
  if (!has_scheme || !IsPlain(name) || Printable(options.url) != options.url) {
    return InvalidArgument("{} is not s3://BUCKET[/PREFIX] or gs://BUCKET[/PREFIX]",
                           Quote(options.url));
  }
  RETURN_IF_ERROR(CheckLimit("bytes in a bucket and prefix", path.size(), kMaxPrefixBytes));
  address.prefix = (std::string(path) + "/").substr(name.size() + 1);

  address.ca_file = Environment("AWS_CA_BUNDLE");
  std::string style = options.addressing;
  if (address.is_google) {
    address.region = FirstGiven({options.region, "auto"});
    RETURN_IF_ERROR(
        SetEndpoint(FirstGiven({options.endpoint, "https://storage.googleapis.com"}), address));
  } else {
    ASSIGN_OR_RETURN(const AwsProfile profile, AwsProfile::Read());
    address.doubt = profile.doubt();
    address.ca_file = FirstGiven({address.ca_file, ExpandHome(profile["ca_bundle"])});
    address.region =
        FirstGiven({options.region, Environment("AWS_REGION"), Environment("AWS_DEFAULT_REGION"),
                    profile["region"], "us-east-1"});
    style = FirstGiven({style, profile["s3.addressing_style"]});
    std::string endpoint = FirstGiven({options.endpoint, profile.EndpointOf("s3")});
    if (endpoint.empty()) {
      endpoint = fmt::format("https://s3.{}.{}", address.region, AwsDomainOf(address.region));
      // AWS's certificate covers a name with no dots only.
      if (style != "path" && name.find('.') == std::string::npos) style = "virtual";
    }
    if (IsPlain(address.region)) RETURN_IF_ERROR(SetEndpoint(endpoint, address));
  }
  if (!IsPlain(address.region)) return InvalidArgument("{} is not a region", Quote(address.region));
  const bool is_ip_address = address.host.starts_with('[') ||
                             address.host.find_first_not_of("0123456789.:") == std::string::npos;
  if (style == "virtual" && !is_ip_address) {
    address.host = name + "." + address.host;
  } else {
    address.root += name + "/";
  }
  return address;
}

}  // namespace shardkeep::server
