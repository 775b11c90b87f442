#include "survive/memory/remote_reads.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "comm/os/process.hpp"

namespace shoal::survival {
namespace {

constexpr int kRequestTag = 3;
constexpr int kReplyTag = 4;
constexpr std::int64_t kReplyBytes = std::int64_t{4} << 20;
constexpr auto kOpaque = comm::DataType::Byte;

}  // namespace

RemoteReads::RemoteReads(comm::Communicator& group, Find find)
    : group_(group), find_(std::move(find)), server_(comm::start_thread("shoal-restore", [this] { serve(); })) {}

RemoteReads::~RemoteReads() {
  // A request from the rank itself ends the thread, and so does the failure of the group.
  static constexpr EntryRange kNothing;
  group_.send({&kNothing, sizeof kNothing}, kOpaque, group_.rank(), kRequestTag);
  server_.join();
}

void RemoteReads::serve() const try {
  for (;;) {
    EntryRange range;
    const comm::Request request = group_.receive({&range, sizeof range}, kOpaque, comm::kAnySource, kRequestTag);
    request.wait();
    if (request.source() == group_.rank()) return;
    const std::span<const std::byte> bytes = find_(range);
    group_.send({bytes.data(), bytes.size()}, kOpaque, request.source(), kReplyTag).wait();
  }
} catch (const std::exception& error) {
  group_.abort(error.what());
}

void RemoteReads::read(int reader, const EntryRange& range, const checkpoint::Sink& sink) const {
  std::string reply;
  for (std::int64_t done = 0; done < range.bytes.count; done += kReplyBytes) {
    EntryRange part = range;
    part.bytes = {range.bytes.first + done, std::min(kReplyBytes, range.bytes.count - done)};
    reply.resize(part.bytes.count);
    group_.send({&part, sizeof part}, kOpaque, reader, kRequestTag).wait();
    group_.receive({reply.data(), reply.size()}, kOpaque, reader, kReplyTag).wait();
    sink(done, reply);
  }
}

}  // namespace shoal::survival
