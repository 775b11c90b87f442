#include "comm/transport/libfabric/device.hpp"

#include <netinet/in.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#include <cstring>
#include <new>
#include <stdexcept>
#include <system_error>

#include "comm/os/library.hpp"
#include "comm/os/sleep.hpp"

namespace shoal::comm {
namespace {

static_assert(offsetof(Operation, context) == 0 && sizeof(Operation::context) >= sizeof(fi_context2));

constexpr std::uint32_t kInterfaceVersion = FI_VERSION(1, 9);
constexpr std::uint64_t kAnyTag = (std::uint64_t{1} << Device::kTagBits) - 1;

/// The rest of libfabric's interface goes through tables in its objects.
struct Libfabric {
  SharedLibrary library{"libfabric.so.1"};
  decltype(&fi_getinfo) get_info = library["fi_getinfo"];
  decltype(&fi_dupinfo) copy_info = library["fi_dupinfo"];
  decltype(&fi_freeinfo) free_info = library["fi_freeinfo"];
  decltype(&fi_fabric) open_fabric = library["fi_fabric"];
  decltype(&fi_strerror) explain = library["fi_strerror"];
};

const Libfabric& libfabric() {
  static const Libfabric loaded;
  return loaded;
}

void check_result(int result, const char* action) {
  if (result != 0) throw std::runtime_error(std::string(action) + " failed: " + libfabric().explain(-result));
}

struct FabricCloser {
  template <class Object>
  void operator()(Object* object) const {
    if (const LibraryCall call; call) fi_close(&object->fid);
  }
  void operator()(fi_info* info) const { libfabric().free_info(info); }
};

template <class Object>
using Owned = std::unique_ptr<Object, FabricCloser>;

template <class Object, class Open>
Owned<Object> make_object(const char* action, Open call) {
  Object* object = nullptr;
  check_result(call(&object), action);
  return Owned<Object>(object);
}

bool has_address(const fi_info& info, const Address& address) {
  const bool is_socket_address =
      info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN || info.addr_format == FI_SOCKADDR_IN6;
  const std::size_t offset = address.v6 ? offsetof(sockaddr_in6, sin6_addr) : offsetof(sockaddr_in, sin_addr);
  const std::size_t bytes = address.v6 ? sizeof(in6_addr) : sizeof(in_addr);
  return is_socket_address && info.src_addrlen >= offset + bytes &&
         static_cast<const sockaddr*>(info.src_addr)->sa_family == (address.v6 ? AF_INET6 : AF_INET) &&
         std::memcmp(static_cast<const char*>(info.src_addr) + offset, address.ip.data(), bytes) == 0;
}

/// Higher is better, and 0 will not do.
int merit_of(const fi_info& info, const Address& near) {
  const std::string_view provider = info.fabric_attr->prov_name;
  const std::uint64_t tags = info.ep_attr->mem_tag_format;
  if ((tags != 0 && tags <= kAnyTag / 2) || info.ep_attr->max_msg_size < Device::kLongestMessage) return 0;
  const bool is_near = has_address(info, near);
  if (provider == "verbs;ofi_rxm" || provider == "efa") return is_near ? 5 : 4;
  if (is_near) return provider.starts_with("tcp") ? 3 : 2;
  // One that runs over sockets must use the interface that reaches the others. This is for hardware of other kinds.
  const bool over_sockets = provider.starts_with("tcp") || provider.starts_with("net") || provider.starts_with("udp") ||
                            provider.starts_with("sockets");
  return over_sockets ? 0 : 1;
}

Owned<fi_info> choose_provider(const Address& near) {
  const Owned<fi_info> hints(libfabric().copy_info(nullptr));
  if (!hints) throw std::bad_alloc();
  // Unless it is asked for remote peers alone, EFA also starts a provider for shared memory, and then cannot be waited
  // on.
  hints->caps = FI_TAGGED | FI_REMOTE_COMM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_TRANSMIT_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  fi_info* first = nullptr;
  const int result = libfabric().get_info(kInterfaceVersion, nullptr, nullptr, 0, hints.get(), &first);
  if (result != -FI_ENODATA) check_result(result, "listing libfabric's providers");
  const Owned<fi_info> list(first);
  const fi_info* best = nullptr;
  for (const fi_info* info = first; info; info = info->next) {
    if (merit_of(*info, near) > (best ? merit_of(*best, near) : 0)) best = info;
  }
  if (!best) {
    throw std::runtime_error(
        "libfabric offers no provider with tagged reliable messages; see FI_PROVIDER and `fi_info -t FI_EP_RDM`");
  }
  Owned<fi_info> chosen(libfabric().copy_info(best));
  if (!chosen) throw std::bad_alloc();
  return chosen;
}

class MemoryRegion final : public Registration {
 public:
  explicit MemoryRegion(fid_mr* region) : region_(region) {}
  void* descriptor() const override { return fi_mr_desc(region_.get()); }

 private:
  Owned<fid_mr> region_;
};

class LibfabricDevice final : public Device {
 public:
  explicit LibfabricDevice(const Address& near);

  std::string provider() const override { return provider_; }
  std::string name() const override { return info_->domain_attr->name; }
  std::string address() const override { return address_; }

  std::optional<Peer> add_peer(std::string_view address) override {
    const LibraryCall call;
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    // A provider reads as many bytes as its own form of address has.
    std::string padded(address);
    padded.resize(address.size() + address_.size() + 1);
    if (!call || fi_av_insert(peers_.get(), padded.data(), 1, &peer, 0, nullptr) != 1) return std::nullopt;
    return peer;
  }

  std::unique_ptr<Registration> register_memory(std::byte* data, std::size_t bytes) override {
    const LibraryCall call;
    fid_mr* region = nullptr;
    const int result =
        call ? fi_mr_reg(domain_.get(), data, bytes, FI_SEND | FI_RECV, 0, ++last_key_, 0, &region, nullptr)
             : -FI_ECANCELED;
    if (result == 0) return std::make_unique<MemoryRegion>(region);
    throw std::system_error(-result, std::generic_category(), "registering memory with libfabric (see `ulimit -l`)");
  }

  Posted send(Operation& operation, Peer peer, std::uint64_t tag) override {
    return post(operation, peer, tag, 0, [this](const fi_msg_tagged& message) {
      return fi_tsendmsg(endpoint_.get(), &message, FI_COMPLETION | FI_TRANSMIT_COMPLETE);
    });
  }

  Posted receive(Operation& operation) override {
    return post(operation, FI_ADDR_UNSPEC, 0, kAnyTag,
                [this](const fi_msg_tagged& message) { return fi_trecvmsg(endpoint_.get(), &message, FI_COMPLETION); });
  }

  std::size_t poll(std::span<Completion, kMostCompletions> completions) override;

  std::optional<pollfd> to_poll() override {
    const LibraryCall call;
    if (!call || wait_descriptor_ < 0) return std::nullopt;
    fid* queue = &completions_->fid;
    const int result = fi_trywait(fabric_.get(), &queue, 1);
    if (result == 0) return pollfd{wait_descriptor_, POLLIN, 0};
    return result == -FI_EAGAIN ? std::optional(kReadyNow) : std::nullopt;
  }

  std::string last_failure() const override { return last_failure_; }
  void stop() override { endpoint_.reset(); }

 private:
  template <class Call>
  Posted post(Operation& operation, fi_addr_t peer, std::uint64_t tag, std::uint64_t ignored, Call start) {
    const LibraryCall call;
    const iovec piece{operation.data, operation.bytes};
    void* descriptor = operation.registration->descriptor();
    const ssize_t result = call ? start({&piece, &descriptor, 1, peer, tag, ignored, &operation, 0}) : -FI_EAGAIN;
    if (result == 0 || result == -FI_EAGAIN) return result == 0 ? Posted::Yes : Posted::TryLater;
    last_failure_ = libfabric().explain(static_cast<int>(-result));
    return Posted::Failed;
  }

  void open_completions();
  void drain_events();

  Owned<fi_info> info_;
  std::string provider_;
  Owned<fid_fabric> fabric_;
  Owned<fid_eq> events_;
  Owned<fid_domain> domain_;
  Owned<fid_av> peers_;
  Owned<fid_cq> completions_;
  Owned<fid_ep> endpoint_;
  int wait_descriptor_ = -1;
  std::string address_;
  std::uint64_t last_key_ = 0;
  std::string last_failure_;
  Instant events_drained_;
};

LibfabricDevice::LibfabricDevice(const Address& near)
    : info_(choose_provider(near)), provider_(info_->fabric_attr->prov_name) {
  fabric_ = make_object<fid_fabric>("opening the fabric", [&](fid_fabric** out) {
    return libfabric().open_fabric(info_->fabric_attr, out, nullptr);
  });
  domain_ = make_object<fid_domain>(
      "opening the device", [&](fid_domain** out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  fi_av_attr table{.type = FI_AV_TABLE};
  peers_ = make_object<fid_av>("making the table of peers",
                               [&](fid_av** out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  open_completions();
  endpoint_ = make_object<fid_ep>("making the endpoint",
                                  [&](fid_ep** out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
  check_result(fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "binding the table of peers");
  check_result(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "binding the completion queue");
  // EFA aborts the process on an error that belongs to no operation, unless it has this queue to report it in.
  fi_eq_attr events{.wait_obj = FI_WAIT_UNSPEC};
  events_ = make_object<fid_eq>("making the event queue",
                                [&](fid_eq** out) { return fi_eq_open(fabric_.get(), &events, out, nullptr); });
  check_result(fi_ep_bind(endpoint_.get(), &events_->fid, 0), "binding the event queue");
  check_result(fi_enable(endpoint_.get()), "enabling the endpoint");
  std::size_t length = 256;
  address_.resize(length);
  check_result(fi_getname(&endpoint_->fid, address_.data(), &length), "reading the endpoint's address");
  address_.resize(length);
}

void LibfabricDevice::open_completions() {
  fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
  completions_ = make_object<fid_cq>("making the completion queue", [&](fid_cq** out) {
    if (fi_cq_open(domain_.get(), &attributes, out, nullptr) == 0) return 0;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(domain_.get(), &attributes, out, nullptr);
  });
  if (attributes.wait_obj == FI_WAIT_FD && fi_control(&completions_->fid, FI_GETWAIT, &wait_descriptor_) != 0)
    wait_descriptor_ = -1;
}

void LibfabricDevice::drain_events() {
  if (Clock::now() - events_drained_ < Milliseconds(100)) return;
  events_drained_ = Clock::now();
  for (fi_eq_err_entry failure{}; fi_eq_readerr(events_.get(), &failure, 0) > 0; failure = {})
    last_failure_ = libfabric().explain(failure.err);
}

std::size_t LibfabricDevice::poll(std::span<Completion, kMostCompletions> completions) {
  const LibraryCall call;
  std::array<fi_cq_tagged_entry, kMostCompletions> entries;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const ssize_t count = call ? fi_cq_read(completions_.get(), entries.data(), entries.size()) : 0;
  for (ssize_t index = 0; index < count; ++index) {
    const fi_cq_tagged_entry& entry = entries[index];
    completions[index] = {static_cast<Operation*>(entry.op_context), true, entry.tag, entry.len};
  }
  if (count >= 0) return count;
  drain_events();
  fi_cq_err_entry failure{};
  if (count != -FI_EAVAIL || fi_cq_readerr(completions_.get(), &failure, 0) != 1) return 0;
  std::array<char, 256> buffer{};
  const char* detail =
      fi_cq_strerror(completions_.get(), failure.prov_errno, failure.err_data, buffer.data(), buffer.size());
  last_failure_ = libfabric().explain(failure.err) + (detail ? " (" + std::string(detail) + ")" : "");
  if (!failure.op_context) return 0;
  completions[0] = {static_cast<Operation*>(failure.op_context)};
  return 1;
}

}  // namespace

std::unique_ptr<Device> open_device(const Address& near) {
  const LibraryCall call;
  if (!call) throw std::runtime_error("the process is exiting");
  return std::make_unique<LibfabricDevice>(near);
}

}  // namespace shoal::comm
