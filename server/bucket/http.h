// HTTP through libcurl, on connections that are kept for reuse.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/bytes.h"
#include "common/mutex.h"

namespace shardkeep::server {

// Bytes to upload, which may be read more than once.
struct HttpBody {
  // Borrows `text`.
  static HttpBody Of(std::string_view text);

  int64_t size_bytes = 0;
  std::function<absl::Status(int64_t offset_bytes, MutableBytes out)> read;
};

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  // Each is "name: value".
  std::vector<std::string> headers;
  HttpBody body;
  // If not empty, takes a successful response's body.
  MutableBytes into;
  // For a service on this machine, or its link: no proxy, and two seconds in all.
  bool is_local = false;
};

struct HttpResponse {
  bool ok() const { return code / 100 == 2; }
  // The text at a path such as "Error/Code" in an XML body, or nothing.
  std::string XmlText(const char* path) const;

  int64_t code = 0;
  // By lower-case name.
  std::map<std::string, std::string> headers;
  std::string body;
  // How much of `into` was filled.
  size_t filled_bytes = 0;
};

// Thread-safe.
class Http {
 public:
  // It trusts the authorities in that file, or else the system's.
  explicit Http(const std::string& ca_file);

  // One attempt. UNAVAILABLE if no whole response came, which includes a transfer that stalls.
  absl::StatusOr<HttpResponse> Perform(const HttpRequest& request);

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;
  Handle Take();

  const std::string ca_file_;
  Mutex mu_;
  std::vector<Handle> idle_ ABSL_GUARDED_BY(mu_);
};

// Percent-encodes all but the characters that RFC 3986 leaves unreserved.
std::string UrlEscape(std::string_view text);
// As in a form, where a plus stands for a space.
std::string UrlUnescape(std::string text);

// Empty if it is not set.
std::string Environment(const char* name);
std::string EnvironmentOr(const char* name, const std::string& otherwise);
// The first that is not empty, if there is one.
std::string FirstGiven(std::initializer_list<std::string> choices);

}  // namespace shardkeep::server
