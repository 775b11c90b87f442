#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "comm/os/library.hpp"

/// The part of OpenSSL's interface that Shoal uses, which is the same from 1.1.1 on. Its types are all opaque, so
/// building needs no header of OpenSSL's, and every build can encrypt.
namespace shoal::comm::openssl {

struct Method;
struct Context;
struct Session;
struct Bio;
struct BioMethod;
struct Digest;
struct Suite;
struct Suites;
struct SharedKey;
struct KeyPair;
struct KeyContext;
struct Certificate;
struct Chain;
struct Time;

inline constexpr int kSetMinimumVersion = 123;
inline constexpr long kTls13 = 0x0304;
inline constexpr std::uint64_t kKeyExchangeOptional = std::uint64_t{1} << 10 | std::uint64_t{1} << 35;
inline constexpr int kDemandCertificate = 0x01 | 0x02;
inline constexpr int kBioSourceAndSink = 0x0400;
inline constexpr int kBioFlush = 11;
inline constexpr int kBioRetryRead = 0x01 | 0x08;
inline constexpr int kEllipticCurve = 408;
inline constexpr int kOnlyOwnKey = 0;

using ClientKeyCallback = int(Session*, const Digest*, const char** name, std::size_t* name_bytes, SharedKey**);
using ServerKeyCallback = int(Session*, const char* name, std::size_t name_bytes, SharedKey**);

struct Api {
  SharedLibrary library{"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};

  int (*initialise)(std::uint64_t, const void*) = library["OPENSSL_init_ssl"];
  unsigned long (*take_error)() = library["ERR_get_error"];
  const char* (*explain)(unsigned long) = library["ERR_reason_error_string"];
  void (*clear_errors)() = library["ERR_clear_error"];

  const Method* (*tls_method)() = library["TLS_method"];
  Context* (*new_context)(const Method*) = library["SSL_CTX_new"];
  long (*control)(Context*, int command, long value, void*) = library["SSL_CTX_ctrl"];
  int (*set_ciphers)(Context*, const char*) = library["SSL_CTX_set_ciphersuites"];
  std::uint64_t (*clear_options)(Context*, std::uint64_t) = library["SSL_CTX_clear_options"];
  int (*set_tickets)(Context*, std::size_t) = library["SSL_CTX_set_num_tickets"];
  void (*on_chain)(Context*, int (*)(Chain*, void*), void*) = library["SSL_CTX_set_cert_verify_callback"];

  Session* (*new_session)(Context*) = library["SSL_new"];
  void (*free_session)(Session*) = library["SSL_free"];
  void (*on_client_key)(Session*, ClientKeyCallback*) = library["SSL_set_psk_use_session_callback"];
  void (*on_server_key)(Session*, ServerKeyCallback*) = library["SSL_set_psk_find_session_callback"];
  int (*use_certificate)(Session*, Certificate*) = library["SSL_use_certificate"];
  int (*use_key_pair)(Session*, KeyPair*) = library["SSL_use_PrivateKey"];
  void (*set_verify)(Session*, int mode, void* callback) = library["SSL_set_verify"];
  void (*be_client)(Session*) = library["SSL_set_connect_state"];
  void (*be_server)(Session*) = library["SSL_set_accept_state"];
  void (*set_bio)(Session*, Bio* in, Bio* out) = library["SSL_set_bio"];
  Bio* (*bio_of)(const Session*) = library["SSL_get_rbio"];
  int (*handshake)(Session*) = library["SSL_do_handshake"];
  int (*used_shared_key)(const Session*) = library["SSL_session_reused"];
  int (*write)(Session*, const void*, int bytes) = library["SSL_write"];
  int (*read)(Session*, void*, int bytes) = library["SSL_read"];
  int (*unread_bytes)(const Session*) = library["SSL_pending"];
  int (*update_key)(Session*, int whose) = library["SSL_key_update"];

  Suites* (*allowed_suites)(Session*) = library["SSL_get1_supported_ciphers"];
  void (*free_suites)(Suites*) = library["OPENSSL_sk_free"];
  int (*count_suites)(const Suites*) = library["OPENSSL_sk_num"];
  const Suite* (*suite_at)(const Suites*, int index) = library["OPENSSL_sk_value"];
  const char* (*name_of)(const Suite*) = library["SSL_CIPHER_get_name"];

  SharedKey* (*new_shared_key)() = library["SSL_SESSION_new"];
  void (*free_shared_key)(SharedKey*) = library["SSL_SESSION_free"];
  int (*set_key_bytes)(SharedKey*, const unsigned char*, std::size_t) = library["SSL_SESSION_set1_master_key"];
  int (*set_key_suite)(SharedKey*, const Suite*) = library["SSL_SESSION_set_cipher"];
  int (*set_key_version)(SharedKey*, int) = library["SSL_SESSION_set_protocol_version"];

  BioMethod* (*new_bio_method)(int type, const char* name) = library["BIO_meth_new"];
  int (*on_bio_read)(BioMethod*, int (*)(Bio*, char*, int)) = library["BIO_meth_set_read"];
  int (*on_bio_write)(BioMethod*, int (*)(Bio*, const char*, int)) = library["BIO_meth_set_write"];
  int (*on_bio_control)(BioMethod*, long (*)(Bio*, int, long, void*)) = library["BIO_meth_set_ctrl"];
  Bio* (*new_bio)(const BioMethod*) = library["BIO_new"];
  void (*set_bio_ready)(Bio*, int) = library["BIO_set_init"];
  void (*set_bio_data)(Bio*, void*) = library["BIO_set_data"];
  void* (*bio_data)(Bio*) = library["BIO_get_data"];
  void (*set_bio_flags)(Bio*, int) = library["BIO_set_flags"];
  void (*clear_bio_flags)(Bio*, int) = library["BIO_clear_flags"];

  KeyContext* (*new_key_context)(int algorithm, void*) = library["EVP_PKEY_CTX_new_id"];
  void (*free_key_context)(KeyContext*) = library["EVP_PKEY_CTX_free"];
  int (*set_parameter)(KeyContext*, const char* name, const char* value) = library["EVP_PKEY_CTX_ctrl_str"];
  int (*begin_generating)(KeyContext*) = library["EVP_PKEY_keygen_init"];
  int (*generate)(KeyContext*, KeyPair**) = library["EVP_PKEY_keygen"];
  void (*free_key_pair)(KeyPair*) = library["EVP_PKEY_free"];

  Certificate* (*new_certificate)() = library["X509_new"];
  void (*free_certificate)(Certificate*) = library["X509_free"];
  int (*set_public_key)(Certificate*, KeyPair*) = library["X509_set_pubkey"];
  Time* (*valid_from)(const Certificate*) = library["X509_getm_notBefore"];
  Time* (*valid_until)(const Certificate*) = library["X509_getm_notAfter"];
  Time* (*set_to_now_plus)(Time*, long seconds) = library["X509_gmtime_adj"];
  int (*sign)(Certificate*, KeyPair*, const Digest*) = library["X509_sign"];
  int (*digest_certificate)(const Certificate*, const Digest*, unsigned char* out, unsigned*) = library["X509_digest"];
  Certificate* (*first_of)(Chain*) = library["X509_STORE_CTX_get0_cert"];
  void* (*chain_data)(Chain*, int index) = library["X509_STORE_CTX_get_ex_data"];
  int (*index_of_session)() = library["SSL_get_ex_data_X509_STORE_CTX_idx"];

  const Digest* (*sha256)() = library["EVP_sha256"];
  int (*digest)(const void*, std::size_t, unsigned char* out, unsigned*, const Digest*, void*) = library["EVP_Digest"];
};

/// This machine has no OpenSSL, or one that refuses what Shoal needs. The message has the remedy.
struct Unusable : std::runtime_error {
  explicit Unusable(const std::string& cause);
};

/// Loads the library on first use. Throws Unusable.
const Api& api();

/// OpenSSL's words for this thread's first error. It forgets all of them.
std::string take_reason();

struct Free {
  void operator()(Session* session) const { release(api().free_session, session); }
  void operator()(Suites* suites) const { release(api().free_suites, suites); }
  void operator()(SharedKey* key) const { release(api().free_shared_key, key); }
  void operator()(KeyContext* context) const { release(api().free_key_context, context); }
  void operator()(KeyPair* pair) const { release(api().free_key_pair, pair); }
  void operator()(Certificate* certificate) const { release(api().free_certificate, certificate); }

  template <class Object>
  static void release(void (*free_object)(Object*), Object* object) {
    if (const LibraryCall call; call) free_object(object);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, Free>;

std::string to_hex(std::span<const unsigned char> bytes);

}  // namespace shoal::comm::openssl
