#include "server/bucket/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "common/limits.h"
#include "common/status.h"
#include "transport/credentials.h"

namespace shardkeep::server {
namespace {

constexpr long kConnectSeconds = 5;
constexpr long kLocalSeconds = 2;
// A transfer is given up once it has been this slow for this long.
constexpr long kStalledBytesPerSecond = 1024;
constexpr long kStalledSeconds = 15;
constexpr long kBufferBytes = 512 * kKiB;
// Ample for a page of a listing, which is the longest body that is not read into place.
constexpr size_t kMaxBodyBytes = 16 * kMiB;

struct Transfer {
  CURL* handle;
  const HttpRequest& request;
  HttpResponse response;
  int64_t sent_bytes = 0;
  absl::Status read;
};

int64_t CodeOf(CURL* handle) {
  long code = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
  return code;
}

size_t Receive(char* data, size_t, size_t bytes, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  HttpResponse& response = transfer.response;
  response.code = CodeOf(transfer.handle);
  if (transfer.request.into.empty() || !response.ok()) {
    return response.body.append(data, bytes).size() <= kMaxBodyBytes ? bytes : 0;
  }
  const MutableBytes room = transfer.request.into.subspan(response.filled_bytes);
  if (bytes > room.size()) return 0;
  CopyBytes(AsBytes({data, bytes}), room.data());
  response.filled_bytes += bytes;
  return bytes;
}

size_t Supply(char* data, size_t, size_t room_bytes, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const HttpBody& body = transfer.request.body;
  const size_t bytes = std::min<size_t>(room_bytes, body.size_bytes - transfer.sent_bytes);
  transfer.read = body.read(transfer.sent_bytes, std::as_writable_bytes(std::span(data, bytes)));
  transfer.sent_bytes += static_cast<int64_t>(bytes);
  return transfer.read.ok() ? bytes : CURL_READFUNC_ABORT;
}

// libcurl starts over when a connection that it had kept turns out to be closed.
int Rewind(void* context, curl_off_t offset_bytes, int) {
  static_cast<Transfer*>(context)->sent_bytes = offset_bytes;
  return CURL_SEEKFUNC_OK;
}

void Prepare(Transfer& transfer) {
  CURL* handle = transfer.handle;
  const HttpRequest& request = transfer.request;
  curl_easy_setopt(handle, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L);  // A key may have ".." in it.
  curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, kStalledBytesPerSecond);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, kStalledSeconds);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, Receive);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  if (request.body.read) {
    curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, curl_off_t{request.body.size_bytes});
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    curl_easy_setopt(handle, CURLOPT_READFUNCTION, Supply);
    curl_easy_setopt(handle, CURLOPT_READDATA, &transfer);
    curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, Rewind);
    curl_easy_setopt(handle, CURLOPT_SEEKDATA, &transfer);
  }
  if (request.is_local) {
    curl_easy_setopt(handle, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(handle, CURLOPT_TIMEOUT, kLocalSeconds);
  }
}

}  // namespace

HttpBody HttpBody::Of(std::string_view text) {
  return {std::ssize(text), [text](int64_t offset_bytes, MutableBytes out) {
            CopyBytes(AsBytes(text.substr(offset_bytes, out.size())), out.data());
            return absl::OkStatus();
          }};
}

std::string HttpResponse::XmlText(const char* path) const {
  pugi::xml_document document;
  document.load_buffer(body.data(), body.size());
  return document.first_element_by_path(path).child_value();
}

Http::Http(const std::string& ca_file) : ca_file_(FirstGiven({ca_file, SystemAuthorities()})) {
  static const CURLcode kInitialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  CHECK(kInitialised == CURLE_OK);
}

Http::Handle Http::Take() {
  const MutexLock lock(mu_);
  if (idle_.empty()) return {curl_easy_init(), curl_easy_cleanup};
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

absl::StatusOr<HttpResponse> Http::Perform(const HttpRequest& request) {
  Handle handle = Take();
  Transfer transfer{handle.get(), request};
  Prepare(transfer);
  if (!ca_file_.empty()) curl_easy_setopt(handle.get(), CURLOPT_CAINFO, ca_file_.c_str());
  curl_slist* headers = nullptr;
  for (const std::string& header : request.headers) {
    headers = curl_slist_append(headers, header.c_str());
  }
  curl_easy_setopt(handle.get(), CURLOPT_HTTPHEADER, headers);
  std::array<char, CURL_ERROR_SIZE> why{};
  curl_easy_setopt(handle.get(), CURLOPT_ERRORBUFFER, why.data());

  const CURLcode result = curl_easy_perform(handle.get());
  transfer.response.code = CodeOf(handle.get());
  for (curl_header* header = nullptr;
       (header = curl_easy_nextheader(handle.get(), CURLH_HEADER, -1, header)) != nullptr;) {
    transfer.response.headers[absl::AsciiStrToLower(header->name)] = header->value;
  }
  curl_easy_reset(handle.get());  // It keeps its connections.
  curl_slist_free_all(headers);
  {
    const MutexLock lock(mu_);
    idle_.push_back(std::move(handle));
  }
  RETURN_IF_ERROR(transfer.read);
  if (result == CURLE_OK) return std::move(transfer.response);
  return Error(absl::StatusCode::kUnavailable, "{}{}",
               why[0] != '\0' ? why.data() : curl_easy_strerror(result),
               result == CURLE_PEER_FAILED_VERIFICATION
                   ? "; AWS_CA_BUNDLE can name a private authority"
                   : "");
}

std::string UrlEscape(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, std::string(text).c_str(), static_cast<int>(text.size())),
      curl_free);
  return escaped.get();
}

std::string UrlUnescape(std::string text) {
  std::ranges::replace(text, '+', ' ');
  int bytes = 0;
  const std::unique_ptr<char, void (*)(void*)> plain(
      curl_easy_unescape(nullptr, text.c_str(), static_cast<int>(text.size()), &bytes), curl_free);
  return {plain.get(), static_cast<size_t>(bytes)};
}

std::string EnvironmentOr(const char* name, const std::string& otherwise) {
  return FirstGiven({Environment(name), otherwise});
}

std::string FirstGiven(std::initializer_list<std::string> choices) {
  const auto* given = std::ranges::find_if_not(choices, &std::string::empty);
  return given == choices.end() ? "" : *given;
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

}  // namespace shardkeep::server
