#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "comm/os/process.hpp"

/// All that the rest of the library sees of a transport. Each transport has a folder beside this file.
namespace shoal::comm {

/// Ordered, reliable bytes in both directions. It never blocks, and serves one thread at a time.
class Connection {
 public:
  virtual ~Connection() = default;

  /// Each returns the bytes moved, which is 0 if it must wait, or nothing once that direction has ended.
  virtual std::optional<std::size_t> write(std::span<const iovec> pieces) = 0;
  virtual std::optional<std::size_t> read(std::span<const iovec> pieces) = 0;

  /// A transport may take bytes and *hold* them: they would be lost if this process ended. They are among the last
  /// held() that it took, and flush() moves them on. That returns false once writing has ended.
  virtual std::size_t held() const { return 0; }
  virtual bool flush() { return true; }

  /// As write(), but the transport may go on reading the caller's memory for as long as has_borrowed().
  virtual std::optional<std::size_t> lend(std::span<const iovec> pieces) { return write(pieces); }
  virtual bool can_borrow() const { return false; }
  virtual bool has_borrowed() const { return false; }

  /// For wait_for_any. It fires once reading, writing or flush() can move something, or fewer bytes are held.
  virtual pollfd to_poll(bool reading, bool writing) = 0;

  /// Whether it ended because the other side, or someone in between, sent what the key does not vouch for.
  virtual bool is_forged() const { return false; }
  /// Whether the other side has used the key, even if nothing can be read yet.
  virtual bool has_shown_key() const { return false; }
  /// The TLS library's reason, if the two sides could not agree and a wrong key is not why.
  virtual std::string refusal() const { return {}; }
  /// Why writing has ended, on a transport where that says nothing of whether the other side lives.
  virtual std::string failure() const { return {}; }
  /// The socket that carries it, if any, for questions to the kernel.
  virtual const Descriptor* socket() const { return nullptr; }
};

/// Walks through the memory of one read or write.
class IoCursor {
 public:
  explicit IoCursor(std::span<const iovec> pieces) : pieces_(pieces) {}

  /// What is left of the current piece. Empty only at the end of all.
  std::span<char> rest() {
    for (; rest_.empty() && !pieces_.empty(); pieces_ = pieces_.subspan(1))
      rest_ = {static_cast<char*>(pieces_.front().iov_base), pieces_.front().iov_len};
    return rest_;
  }

  std::span<char> take(std::size_t most) {
    const std::span<char> taken = rest().first(std::min(most, rest().size()));
    rest_ = rest_.subspan(taken.size());
    passed_ += taken.size();
    return taken;
  }

  /// These fill `to`, or empty `from`, as far as the memory goes. They return the bytes copied.
  std::size_t copy_to(std::span<char> to) {
    std::size_t done = 0;
    for (std::span<char> from; !(from = take(to.size() - done)).empty(); done += from.size())
      std::copy_n(from.data(), from.size(), to.data() + done);
    return done;
  }

  std::size_t copy_from(std::span<const char> from) {
    std::size_t done = 0;
    for (std::span<char> to; !(to = take(from.size() - done)).empty(); done += to.size())
      std::copy_n(from.data() + done, to.size(), to.data());
    return done;
  }

  /// Whether the piece after the current one would fit in `bytes` together with what is left of that.
  bool next_fits_in(std::size_t bytes) {
    const std::size_t left = rest().size();
    return !pieces_.empty() && left + pieces_.front().iov_len <= bytes;
  }

  std::size_t passed() const { return passed_; }

 private:
  std::span<const iovec> pieces_;
  std::span<char> rest_;
  std::size_t passed_ = 0;
};

inline std::optional<std::size_t> write_some(Connection& connection, std::string_view bytes) {
  const iovec piece{const_cast<char*>(bytes.data()), bytes.size()};
  return connection.write({&piece, 1});
}

inline std::optional<std::size_t> read_some(Connection& connection, void* data, std::size_t bytes) {
  const iovec piece{data, bytes};
  return connection.read({&piece, 1});
}

/// One rank's place on one transport, where its connections begin and end. Any thread may use it.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  /// `address` is in the transport's own form. Null if the other side cannot be reached, with errno EAGAIN if it is
  /// only busy. A connection may instead fail later, in its first transfer. Throws if this machine is short of
  /// something.
  virtual std::unique_ptr<Connection> dial(std::string_view address) = 0;
  /// Null, with errno set, if no connection waits.
  virtual std::unique_ptr<Connection> accept() = 0;
  /// Fires when one does.
  virtual pollfd to_poll() = 0;

  /// Tells of memory whose end the library will see, so that a transport may register it and borrow from it.
  virtual void note_memory(const std::shared_ptr<std::byte>& /*block*/, std::size_t /*bytes*/) {}
};

}  // namespace shoal::comm
