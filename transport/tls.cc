#include "transport/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <cstdlib>
#include <vector>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "transport/credentials.h"

namespace shardkeep {
namespace {

// The fastest first, where the CPU has instructions for AES.
constexpr char kCiphers[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";
// Several records for each system call. The buffer is freed whenever it is empty.
constexpr size_t kTlsReadBytes = 128 * kKiB;

using Certificate = std::unique_ptr<X509, void (*)(X509*)>;
using PemReader = std::unique_ptr<BIO, int (*)(BIO*)>;

PemReader ReaderOf(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free};
}

absl::StatusOr<std::vector<Certificate>> ReadCertificates(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string pem, ReadPem(path));
  const PemReader reader = ReaderOf(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509_AUX(reader.get(), nullptr, nullptr, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (certificates.empty()) return Annotate(TlsError(), Quote(path));
  ERR_clear_error();  // The end of the file counts as one.
  return certificates;
}

absl::Status UseIdentity(SSL_CTX* context, const TlsFiles& files) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> chain, ReadCertificates(files.cert));
  ASSIGN_OR_RETURN(const std::string pem, ReadPem(files.key));
  std::string no_passphrase;  // Otherwise OpenSSL asks for one on the terminal.
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> key(
      PEM_read_bio_PrivateKey(ReaderOf(pem).get(), nullptr, nullptr, no_passphrase.data()),
      EVP_PKEY_free);
  bool used = key && SSL_CTX_use_certificate(context, chain.front().get()) == 1 &&
              SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (const Certificate& issuer : std::span(chain).subspan(1)) {
    used = used && SSL_CTX_add1_chain_cert(context, issuer.get()) == 1;
  }
  return used ? absl::OkStatus() : Annotate(TlsError(), Quote(files.cert));
}

absl::Status Trust(SSL_CTX* context, const std::string& path) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> authorities, ReadCertificates(path));
  for (const Certificate& authority : authorities) {
    if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) != 1)
      return TlsError();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> NewContext(const TlsFiles& files) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (!context || SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context.get(), kCiphers) != 1) {
    return TlsError();
  }
  SSL_CTX_set_num_tickets(context.get(), 0);
  SSL_CTX_set_read_ahead(context.get(), 1);
  SSL_CTX_set_default_read_buffer_len(context.get(), kTlsReadBytes);
  SSL_CTX_set_mode(context.get(), SSL_MODE_RELEASE_BUFFERS);
  if (!files.cert.empty()) RETURN_IF_ERROR(UseIdentity(context.get(), files));
  if (!files.ca.empty()) RETURN_IF_ERROR(Trust(context.get(), files.ca));
  return context;
}

}  // namespace

absl::Status TlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return Error(absl::StatusCode::kUnavailable, "TLS: {}",
               reason != nullptr ? reason : "the connection was closed");
}

absl::StatusOr<TlsContext> TlsContext::ForServer(const TlsFiles& files) {
  ASSIGN_OR_RETURN(std::shared_ptr<SSL_CTX> context, NewContext(files));
  if (!files.ca.empty()) {
    SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
  return TlsContext(std::move(context));
}

absl::StatusOr<TlsContext> TlsContext::ForClient(const TlsFiles& files) {
  TlsFiles used = files;
  const char* roots = std::getenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH");
  if (used.ca.empty()) used.ca = roots != nullptr ? roots : SystemAuthorities();
  ASSIGN_OR_RETURN(std::shared_ptr<SSL_CTX> context, NewContext(used));
  if (used.ca.empty() && SSL_CTX_set_default_verify_paths(context.get()) != 1) return TlsError();
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  return TlsContext(std::move(context));
}

TlsSession TlsContext::Accept() const {
  TlsSession session(SSL_new(context_.get()), SSL_free);
  CHECK(session != nullptr);
  SSL_set_accept_state(session.get());
  return session;
}

absl::StatusOr<TlsSession> TlsContext::Connect(const std::string& host) const {
  TlsSession session(SSL_new(context_.get()), SSL_free);
  CHECK(session != nullptr && !host.empty());
  SSL_set_connect_state(session.get());
  SSL_set_hostflags(session.get(), X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  if (SSL_set1_host(session.get(), host.c_str()) != 1) return TlsError();
  return session;
}

}  // namespace shardkeep
