#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "comm/transport/tls/openssl.hpp"
#include "comm/transport/tls/proof.hpp"

namespace shoal::comm {

/// Loads OpenSSL and sets it up, unless that has been done. Throws openssl::Unusable.
void prepare_tls();

/// Encrypted bytes on their way between OpenSSL and the transport. A page takes memory only once it is used.
class RecordBatch {
 public:
  /// The most that one record of TLS carries.
  static constexpr std::size_t kRecordContent = 16384;
  /// Such a record, and what may come with it: a change of key before, and an alert after.
  static constexpr std::size_t kRoomForRecord = kRecordContent + 1024;
  /// Fifteen records go through one system call, and still lie in the cache between it and the cipher. The kernel
  /// handles a send in packets of just under 64 KiB, and a sixteenth would spill into a fifth.
  static constexpr std::size_t kCapacity = 15 * kRecordContent + 2048;

  std::string_view view() const { return {memory_.get() + begin_, end_ - begin_}; }
  bool empty() const { return begin_ == end_; }
  std::span<char> room() const { return {memory_.get() + end_, kCapacity - end_}; }

  void grow(std::size_t bytes) { end_ += bytes; }
  /// Room comes back once all have gone.
  void drop(std::size_t bytes) {
    begin_ += bytes;
    if (empty()) begin_ = end_ = 0;
  }

 private:
  std::unique_ptr<char[]> memory_ = std::make_unique_for_overwrite<char[]>(kCapacity);  // NOLINT(*-avoid-c-arrays)
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

/// One side of a TLS 1.3 session of OpenSSL's. It takes from one batch and adds to another, and its owner moves those.
/// So a system call serves many records, where OpenSSL would make one or two for each. OpenSSL's own read-ahead is no
/// substitute: version 3.0 moves all that is left of it after every record.
class TlsSession {
 public:
  enum class State : std::uint8_t {
    UnderWay,
    Done,
    Unknown,   ///< The other side has an identity that is not known here.
    WrongKey,  ///< It says that it has another key.
    Refused,   ///< For any other reason, such as either machine's TLS policy.
  };

  TlsSession(Proof proof, Side side, RecordBatch& incoming, RecordBatch& outgoing);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  State shake_hands();
  /// Whether the other side has used the shared key, which its first message does.
  bool has_seen_key() const;
  /// OpenSSL's words, after Refused.
  const std::string& reason() const { return reason_; }

  // The rest is for after Done.
  /// Adds one record, for which there must be room. Both return false if OpenSSL fails.
  bool encrypt(std::span<const char> content);
  bool change_key();
  /// Gives the bytes that it wrote, which are 0 if more must come first. Gives nothing if either side has got bytes
  /// that the other did not send.
  std::optional<std::size_t> decrypt(std::span<char> out);
  /// Whether decrypt() has anything to work on.
  bool has_input() const;

 private:
  friend void prepare_tls();
  struct Setup;
  static const Setup& setup();
  static TlsSession& behind(const openssl::Session* session);
  static int give_key(const openssl::Session* session, openssl::SharedKey** key);
  State judge_failure();

  const openssl::Api& ssl_ = openssl::api();
  Proof proof_;
  RecordBatch& incoming_;
  RecordBatch& outgoing_;
  openssl::Owned<openssl::Session> session_;
  bool starved_ = false;  // OpenSSL's last request for bytes got none.
  std::string their_fingerprint_;
  std::string reason_;
};

}  // namespace shoal::comm
