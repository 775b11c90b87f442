#include "comm/transport/sockets/endpoints.hpp"

#include <utility>

namespace shoal::comm {
namespace {

class SocketConnection final : public Connection {
 public:
  explicit SocketConnection(Descriptor socket) : socket_(std::move(socket)) {}

  std::optional<std::size_t> write(std::span<const iovec> pieces) override { return send_some(socket_, pieces); }

  std::optional<std::size_t> read(std::span<const iovec> pieces) override {
    return pieces.size() == 1 ? receive_some(socket_, pieces[0].iov_base, pieces[0].iov_len)
                              : receive_some(socket_, pieces);
  }

  pollfd to_poll(bool reading, bool writing) override {
    const auto events = static_cast<short>((reading ? POLLIN : 0) | (writing ? POLLOUT : 0));
    return {events != 0 ? socket_.get() : -1, events, 0};
  }

  const Descriptor* socket() const override { return &socket_; }

 private:
  Descriptor socket_;
};

class SocketEndpoint : public Endpoint {
 public:
  explicit SocketEndpoint(Descriptor listener) : listener_(std::move(listener)) {}

  std::unique_ptr<Connection> accept() override { return connection_over(accept_from(listener_)); }
  pollfd to_poll() override { return {listener_.get(), POLLIN, 0}; }

 private:
  Descriptor listener_;
};

class TcpEndpoint final : public SocketEndpoint {
 public:
  TcpEndpoint(Descriptor listener, std::optional<Address> source)
      : SocketEndpoint(std::move(listener)), source_(source) {}

  std::unique_ptr<Connection> dial(std::string_view bytes) override {
    Address address;
    bytes.copy(reinterpret_cast<char*>(&address), sizeof address);
    return connection_over(dial_tcp(address, source_));
  }

 private:
  std::optional<Address> source_;
};

class LocalEndpoint final : public SocketEndpoint {
 public:
  using SocketEndpoint::SocketEndpoint;

  std::unique_ptr<Connection> dial(std::string_view name) override {
    return connection_over(dial_local(std::string(name)));
  }
};

}  // namespace

std::unique_ptr<Connection> connection_over(Descriptor socket) {
  return socket ? std::make_unique<SocketConnection>(std::move(socket)) : nullptr;
}

std::shared_ptr<Endpoint> open_tcp_endpoint(Address& address, bool dials_from_there) {
  Descriptor listener = listen_tcp(address);
  return std::make_shared<TcpEndpoint>(std::move(listener), dials_from_there ? std::optional(address) : std::nullopt);
}

std::string tcp_address(const Address& address) { return {reinterpret_cast<const char*>(&address), sizeof address}; }

std::shared_ptr<Endpoint> open_local_endpoint(const std::string& name) { return local_endpoint_at(listen_local(name)); }

std::shared_ptr<Endpoint> local_endpoint_at(Descriptor listener) {
  return std::make_shared<LocalEndpoint>(std::move(listener));
}

}  // namespace shoal::comm
