#include "comm/transport/tls/encryption.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "comm/os/sleep.hpp"
#include "comm/transport/tls/session.hpp"

namespace shoal::comm {
namespace {

/// The first byte of a record that holds a handshake.
constexpr char kHandshakeRecord = 22;
/// Up to here, copying pieces together is cheaper than a record for each.
constexpr std::size_t kMostGathered = 4096;

class TlsConnection final : public Connection {
 public:
  TlsConnection(std::unique_ptr<Connection> plain, const Proof& proof, Side side, std::uint64_t records_per_key)
      : plain_(std::move(plain)), side_(side), records_per_key_(records_per_key) {
    if (const LibraryCall call; call) session_ = std::make_unique<TlsSession>(proof, side, inbox_, outbox_);
  }

  std::optional<std::size_t> write(std::span<const iovec> pieces) override;
  std::optional<std::size_t> read(std::span<const iovec> pieces) override;
  bool flush() override;
  pollfd to_poll(bool reading, bool writing) override;

  // A record is of no use until its last byte has come.
  std::size_t held() const override {
    const std::size_t sealed = outbox_.view().size() + plain_->held();
    return sealed == 0 ? 0 : sealed + RecordBatch::kRecordContent;
  }
  bool is_forged() const override { return forged_; }
  bool has_shown_key() const override { return key_shown_; }
  std::string refusal() const override { return refusal_; }
  std::string failure() const override { return plain_->failure(); }
  const Descriptor* socket() const override { return plain_->socket(); }

 private:
  bool shake_hands();
  /// For an empty inbox. Returns whether any bytes came.
  bool receive();
  bool add_record(IoCursor& source);
  void end(bool forged) {
    read_ended_ = write_ended_ = true;
    forged_ = forged;
  }

  std::unique_ptr<Connection> plain_;
  Side side_;
  std::uint64_t records_per_key_;
  std::uint64_t records_under_key_ = 0;
  RecordBatch outbox_;
  RecordBatch inbox_;
  std::unique_ptr<TlsSession> session_;
  std::string refusal_;
  bool begun_ = false;
  bool open_ = false;
  bool key_shown_ = false;
  bool read_ended_ = false;
  bool write_ended_ = false;
  bool forged_ = false;
};

bool TlsConnection::receive() {
  const auto received = read_some(*plain_, inbox_.room().data(), inbox_.room().size());
  read_ended_ = !received;
  inbox_.grow(received.value_or(0));
  return received > 0;
}

bool TlsConnection::shake_hands() {
  using State = TlsSession::State;
  if (open_ || read_ended_) return open_;
  const bool speaks_first = side_ == Side::Dialling && !begun_;
  if (!speaks_first && !receive()) {
    write_ended_ = !flush() || read_ended_;
    return false;
  }
  // What does not even begin as a handshake gets no answer.
  if (!std::exchange(begun_, true) && !speaks_first && inbox_.view().front() != kHandshakeRecord) {
    end(true);
    return false;
  }
  const State state = session_->shake_hands();
  key_shown_ = session_->has_seen_key();
  flush();
  open_ = state == State::Done;
  if (!open_ && state != State::UnderWay) end(state != State::Unknown);
  if (state == State::Refused) refusal_ = session_->reason();
  return open_;
}

bool TlsConnection::add_record(IoCursor& source) {
  if (++records_under_key_ > records_per_key_) {
    records_under_key_ = 1;
    if (!session_->change_key()) return false;
  }
  if (!source.next_fits_in(kMostGathered)) return session_->encrypt(source.take(RecordBatch::kRecordContent));
  std::array<char, kMostGathered> gathered;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::size_t bytes = 0;
  while (!source.rest().empty() && bytes + source.rest().size() <= gathered.size())
    bytes += source.copy_to({&gathered[bytes], source.rest().size()});
  return session_->encrypt({gathered.data(), bytes});
}

std::optional<std::size_t> TlsConnection::write(std::span<const iovec> pieces) {
  const LibraryCall call;
  if (!call) return 0;
  IoCursor source(pieces);
  while (shake_hands() && flush() && outbox_.empty() && !source.rest().empty()) {
    while (!write_ended_ && !source.rest().empty() && outbox_.room().size() >= RecordBatch::kRoomForRecord)
      write_ended_ = !add_record(source);
  }
  return write_ended_ ? std::nullopt : std::optional(source.passed());
}

std::optional<std::size_t> TlsConnection::read(std::span<const iovec> pieces) {
  const LibraryCall call;
  if (!call) return 0;
  IoCursor destination(pieces);
  while (shake_hands() && !read_ended_ && !destination.rest().empty()) {
    if (!session_->has_input() && (destination.passed() > 0 || !receive())) break;
    if (const std::optional<std::size_t> bytes = session_->decrypt(destination.rest())) {
      destination.take(*bytes);
    } else {
      flush();  // Without OpenSSL's alert, the other side would take the end of the connection for this one's death.
      end(true);
    }
  }
  return destination.passed() == 0 && read_ended_ ? std::nullopt : std::optional(destination.passed());
}

bool TlsConnection::flush() {
  if (write_ended_) return false;
  const auto sent = outbox_.empty() ? 0 : write_some(*plain_, outbox_.view());
  write_ended_ = !sent || !plain_->flush();
  outbox_.drop(write_ended_ ? outbox_.view().size() : sent.value_or(0));
  return !write_ended_;
}

pollfd TlsConnection::to_poll(bool reading, bool writing) {
  const LibraryCall call;
  if (!call) return {-1, 0, 0};
  if ((reading && read_ended_) || (writing && write_ended_)) return kReadyNow;
  const bool has_unsent = !outbox_.empty() && !write_ended_;
  if (!open_ && (reading || writing))
    return side_ == Side::Dialling && !begun_ ? kReadyNow : plain_->to_poll(true, has_unsent);
  if (reading && session_->has_input()) return kReadyNow;
  return plain_->to_poll(reading, writing || has_unsent);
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

std::unique_ptr<Connection> encrypt(std::unique_ptr<Connection> plain, const Proof& proof, Side side,
                                    std::uint64_t records_per_key) {
  return std::make_unique<TlsConnection>(std::move(plain), proof, side, records_per_key);
}

std::shared_ptr<Endpoint> encrypt(std::shared_ptr<Endpoint> plain, const Key& key) {
  prepare_tls();
  return std::make_shared<TlsEndpoint>(std::move(plain), key);
}

}  // namespace shoal::comm
