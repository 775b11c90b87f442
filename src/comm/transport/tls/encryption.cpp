#include "comm/transport/tls/encryption.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

#include "comm/os/sleep.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::comm {
namespace {

constexpr std::size_t kRecordBytes = 16384;
// So many bytes go through one system call, and still lie in the cache between it and the cipher.
constexpr std::size_t kCipherBatchBytes = 8 * kRecordBytes;
constexpr std::string_view kKeyIdentity = "shoal";

class TlsConnection final : public Connection {
 public:
  TlsConnection(std::unique_ptr<Connection> plain, const Key& key, Side side, std::uint64_t records_per_key);
  ~TlsConnection() override {
    if (const LibraryCall call; call) ssl_.free_session(session_);
  }
  TlsConnection(const TlsConnection&) = delete;
  TlsConnection& operator=(const TlsConnection&) = delete;

  std::optional<std::size_t> write(std::span<const iovec> pieces) override;
  std::optional<std::size_t> read(std::span<const iovec> pieces) override;
  bool flush() override;
  pollfd to_poll(bool reading, bool writing) override;

  // A record is of no use until its last byte has come.
  std::size_t held() const override {
    const std::size_t sealed = unsent().size() + plain_->held();
    return sealed == 0 ? 0 : sealed + kRecordBytes;
  }
  bool is_forged() const override { return forged_; }
  const Descriptor* socket() const override { return plain_->socket(); }

 private:
  struct Setup {
    Setup();
    openssl::Context* context;
    openssl::BioMethod* bio_method;
  };

  static TlsConnection& behind(openssl::Bio* bio) { return *static_cast<TlsConnection*>(openssl::api().bio_data(bio)); }
  static unsigned give_key(openssl::Session* session, unsigned char* key, unsigned room);
  static int pull(openssl::Bio* bio, char* data, int bytes);
  static int push(openssl::Bio* bio, const char* data, int bytes);

  std::string_view unsent() const { return std::string_view(outbox_).substr(sent_); }
  bool shake_hands();
  bool seal(std::string_view record);
  void explain_failure();

  const openssl::Api& ssl_ = openssl::api();
  std::unique_ptr<Connection> plain_;
  Key key_;
  std::uint64_t records_per_key_;
  openssl::Session* session_ = nullptr;
  std::uint64_t records_ = 0;
  std::string outbox_;
  std::size_t sent_ = 0;
  std::string gathered_;
  bool open_ = false;
  bool starved_ = false;  // OpenSSL's last request for bytes got none.
  bool read_ended_ = false;
  bool write_ended_ = false;
  bool forged_ = false;
};

TlsConnection::Setup::Setup() {
  using namespace openssl;
  const Api& ssl = api();
  context = ssl.new_context(ssl.tls_method());
  bio_method = ssl.new_bio_method(kBioSourceAndSink, "shoal");
  // A ticket would lie unread at a rank that only sends, whose exit would then reset the connection.
  if (!context || !bio_method || ssl.control(context, kSetMinimumVersion, kTls13, nullptr) != 1 ||
      ssl.set_ciphers(context, "TLS_AES_128_GCM_SHA256") != 1 || ssl.set_tickets(context, 0) != 1)
    throw std::runtime_error("the OpenSSL on " + machine_name() + " does not allow TLS 1.3 with AES-128-GCM");
  ssl.control(context, kSetReadAhead, 1, nullptr);
  ssl.set_read_buffer(context, kCipherBatchBytes);
  ssl.on_client_key(context, [](Session* session, const char* /*hint*/, char* identity, unsigned identity_room,
                                unsigned char* key, unsigned key_room) {
    identity[kKeyIdentity.copy(identity, identity_room - 1)] = '\0';
    return give_key(session, key, key_room);
  });
  ssl.on_server_key(context, [](Session* session, const char* identity, unsigned char* key, unsigned key_room) {
    return identity && identity == kKeyIdentity ? give_key(session, key, key_room) : 0;
  });
  ssl.on_bio_read(bio_method, pull);
  ssl.on_bio_write(bio_method, push);
  ssl.on_bio_control(bio_method, [](Bio*, int command, long, void*) { return command == kBioFlush ? 1L : 0L; });
}

TlsConnection::TlsConnection(std::unique_ptr<Connection> plain, const Key& key, Side side,
                             std::uint64_t records_per_key)
    : plain_(std::move(plain)), key_(key), records_per_key_(records_per_key) {
  const LibraryCall call;
  if (!call) return;
  static const Setup setup;
  session_ = ssl_.new_session(setup.context);
  openssl::Bio* bio = session_ ? ssl_.new_bio(setup.bio_method) : nullptr;
  if (!bio) {
    ssl_.free_session(session_);
    throw std::system_error(ENOMEM, std::generic_category(), "starting a TLS connection");
  }
  ssl_.set_bio_data(bio, this);
  ssl_.set_bio_ready(bio, 1);
  ssl_.set_bio(session_, bio, bio);
  (side == Side::Dialling ? ssl_.be_client : ssl_.be_server)(session_);
  // No authority is trusted, so a server that shows a certificate in place of the key is refused.
  if (side == Side::Dialling) ssl_.set_verify(session_, openssl::kVerifyPeer, nullptr);
}

unsigned TlsConnection::give_key(openssl::Session* session, unsigned char* key, unsigned room) {
  const Key& own = behind(openssl::api().bio_of(session)).key_;
  if (room < own.size()) return 0;
  std::ranges::copy(own, key);
  return static_cast<unsigned>(own.size());
}

int TlsConnection::pull(openssl::Bio* bio, char* data, int bytes) {
  TlsConnection& self = behind(bio);
  const auto received = read_some(*self.plain_, data, bytes);
  self.read_ended_ = !received;
  // The end of the bytes is not passed on either: OpenSSL would take it for an error, and refuse to write.
  self.starved_ = received.value_or(0) == 0;
  (self.starved_ ? self.ssl_.set_bio_flags : self.ssl_.clear_bio_flags)(bio, openssl::kBioRetryRead);
  return self.starved_ ? -1 : static_cast<int>(*received);
}

int TlsConnection::push(openssl::Bio* bio, const char* data, int bytes) {
  try {
    behind(bio).outbox_.append(data, bytes);
  } catch (const std::bad_alloc&) {
    behind(bio).write_ended_ = true;
  }
  return bytes;
}

/// For a call of OpenSSL that has failed. Unless it only lacked bytes, it has an alert for the other side.
void TlsConnection::explain_failure() {
  if (starved_) return;
  ssl_.clear_errors();
  flush();
  forged_ = read_ended_ = write_ended_ = true;
}

bool TlsConnection::shake_hands() {
  if (open_ || read_ended_) return open_;
  starved_ = false;
  open_ = ssl_.handshake(session_) == 1 && ssl_.used_shared_key(session_) == 1;
  if (!open_) explain_failure();
  flush();
  write_ended_ = write_ended_ || (!open_ && read_ended_);
  return open_;
}

bool TlsConnection::seal(std::string_view record) {
  if (++records_ % records_per_key_ == 0 && ssl_.update_key(session_, openssl::kOneWayKeyUpdate) != 1)
    write_ended_ = true;
  const int bytes = static_cast<int>(record.size());
  write_ended_ = write_ended_ || ssl_.write(session_, record.data(), bytes) != bytes;
  if (write_ended_) ssl_.clear_errors();
  return !write_ended_;
}

std::optional<std::size_t> TlsConnection::write(std::span<const iovec> pieces) {
  const LibraryCall call;
  if (!call) return 0;
  std::size_t taken = 0;
  std::string_view piece;
  const auto has_more = [&] {
    for (; piece.empty() && !pieces.empty(); pieces = pieces.subspan(1))
      piece = {static_cast<const char*>(pieces.front().iov_base), pieces.front().iov_len};
    return !piece.empty();
  };
  const auto take = [&](std::size_t most) {
    const std::string_view front = piece.substr(0, most);
    piece.remove_prefix(front.size());
    taken += front.size();
    return front;
  };
  while (shake_hands() && flush() && outbox_.empty() && has_more()) {
    while (outbox_.size() < kCipherBatchBytes && has_more()) {
      gathered_.clear();
      const bool whole = piece.size() >= kRecordBytes || pieces.empty();
      while (!whole && gathered_.size() < kRecordBytes && has_more())
        gathered_ += take(kRecordBytes - gathered_.size());
      if (!seal(whole ? take(kRecordBytes) : gathered_)) break;
    }
  }
  return write_ended_ ? std::nullopt : std::optional(taken);
}

std::optional<std::size_t> TlsConnection::read(std::span<const iovec> pieces) {
  const LibraryCall call;
  if (!call) return 0;
  std::size_t total = 0;
  for (std::size_t filled = 0; shake_hands() && !read_ended_ && !pieces.empty();) {
    const iovec& piece = pieces.front();
    starved_ = false;
    const int got = ssl_.read(session_, static_cast<char*>(piece.iov_base) + filled,
                              static_cast<int>(std::min(piece.iov_len - filled, kRecordBytes)));
    if (got <= 0) {
      explain_failure();
      break;
    }
    total += got;
    filled = (filled + got) % piece.iov_len;
    if (filled == 0) pieces = pieces.subspan(1);
    if (ssl_.has_pending(session_) == 0) break;
  }
  return total == 0 && read_ended_ ? std::nullopt : std::optional(total);
}

bool TlsConnection::flush() {
  if (write_ended_) return false;
  const auto sent = outbox_.empty() ? 0 : write_some(*plain_, unsent());
  sent_ += sent.value_or(0);
  write_ended_ = !sent || !plain_->flush();
  if (write_ended_ || unsent().empty()) {
    outbox_.clear();
    sent_ = 0;
  }
  return !write_ended_;
}

pollfd TlsConnection::to_poll(bool reading, bool writing) {
  const LibraryCall call;
  if (!call) return {-1, 0, 0};
  if ((reading && read_ended_) || (writing && write_ended_)) return kReadyNow;
  if (!open_ && (reading || writing)) return starved_ ? plain_->to_poll(true, !outbox_.empty()) : kReadyNow;
  if (reading && !starved_ && ssl_.has_pending(session_) != 0) return kReadyNow;
  return plain_->to_poll(reading, writing || !outbox_.empty());
}

class TlsEndpoint final : public Endpoint {
 public:
  TlsEndpoint(std::shared_ptr<Endpoint> plain, const Key& key) : plain_(std::move(plain)), key_(key) {}

  std::unique_ptr<Connection> dial(std::string_view address) override {
    return wrap(plain_->dial(address), Side::Dialling);
  }
  std::unique_ptr<Connection> accept() override { return wrap(plain_->accept(), Side::Accepting); }
  pollfd to_poll() override { return plain_->to_poll(); }

 private:
  std::unique_ptr<Connection> wrap(std::unique_ptr<Connection> plain, Side side) const {
    return plain ? encrypt(std::move(plain), key_, side) : nullptr;
  }

  std::shared_ptr<Endpoint> plain_;
  Key key_;
};

}  // namespace

std::unique_ptr<Connection> encrypt(std::unique_ptr<Connection> plain, const Key& key, Side side,
                                    std::uint64_t records_per_key) {
  return std::make_unique<TlsConnection>(std::move(plain), key, side, records_per_key);
}

std::shared_ptr<Endpoint> encrypt(std::shared_ptr<Endpoint> plain, const Key& key) {
  return std::make_shared<TlsEndpoint>(std::move(plain), key);
}

}  // namespace shoal::comm
