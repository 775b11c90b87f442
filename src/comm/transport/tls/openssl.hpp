#pragma once

#include <cstddef>
#include <cstdint>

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

inline constexpr int kSetMinimumVersion = 123;
inline constexpr long kTls13 = 0x0304;
inline constexpr int kSetReadAhead = 41;
inline constexpr int kVerifyPeer = 1;
inline constexpr int kOneWayKeyUpdate = 0;
inline constexpr int kBioSourceAndSink = 0x0400;
inline constexpr int kBioFlush = 11;
inline constexpr int kBioRetryRead = 0x01 | 0x08;

using ClientKeyCallback = unsigned(Session*, const char* hint, char* identity, unsigned identity_room,
                                   unsigned char* key, unsigned key_room);
using ServerKeyCallback = unsigned(Session*, const char* identity, unsigned char* key, unsigned key_room);

struct Api {
  SharedLibrary library{"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};

  const Method* (*tls_method)() = library["TLS_method"];
  Context* (*new_context)(const Method*) = library["SSL_CTX_new"];
  long (*control)(Context*, int command, long value, void*) = library["SSL_CTX_ctrl"];
  int (*set_ciphers)(Context*, const char*) = library["SSL_CTX_set_ciphersuites"];
  int (*set_tickets)(Context*, std::size_t) = library["SSL_CTX_set_num_tickets"];
  void (*set_read_buffer)(Context*, std::size_t) = library["SSL_CTX_set_default_read_buffer_len"];
  void (*on_client_key)(Context*, ClientKeyCallback*) = library["SSL_CTX_set_psk_client_callback"];
  void (*on_server_key)(Context*, ServerKeyCallback*) = library["SSL_CTX_set_psk_server_callback"];

  Session* (*new_session)(Context*) = library["SSL_new"];
  void (*free_session)(Session*) = library["SSL_free"];
  void (*set_verify)(Session*, int mode, void* callback) = library["SSL_set_verify"];
  void (*be_client)(Session*) = library["SSL_set_connect_state"];
  void (*be_server)(Session*) = library["SSL_set_accept_state"];
  void (*set_bio)(Session*, Bio* in, Bio* out) = library["SSL_set_bio"];
  Bio* (*bio_of)(const Session*) = library["SSL_get_rbio"];
  int (*handshake)(Session*) = library["SSL_do_handshake"];
  int (*used_shared_key)(const Session*) = library["SSL_session_reused"];
  int (*read)(Session*, void*, int) = library["SSL_read"];
  int (*write)(Session*, const void*, int) = library["SSL_write"];
  int (*has_pending)(const Session*) = library["SSL_has_pending"];
  int (*update_key)(Session*, int kind) = library["SSL_key_update"];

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

  const Digest* (*sha256)() = library["EVP_sha256"];
  int (*digest)(const void*, std::size_t, unsigned char* out, unsigned*, const Digest*, void*) = library["EVP_Digest"];
  void (*clear_errors)() = library["ERR_clear_error"];
};

/// Loads the library on first use. Throws std::runtime_error if that fails.
inline const Api& api() {
  static const Api& loaded = *new Api;
  return loaded;
}

}  // namespace shoal::comm::openssl
