#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace shoal::fsdp {

/// Compute is whichever stream is current, so name it only outside Streams::on.
enum class StreamRole : std::uint8_t { Cast, Gather, Reduce, Compute };

/// A point in a stream's work. Null stands for one that has passed.
using Marker = std::shared_ptr<c10::Event>;

/// The streams that work beside compute. On the CPU there are none, and all of this does nothing.
///
/// Each line of the engine that orders two streams, or the host and a stream, ends in a comment that starts with
/// "order:". The stream tests remove these one at a time.
class Streams {
 public:
  explicit Streams(c10::Device device);

  bool exist() const { return !streams_.empty(); }
  /// Makes the role's stream current.
  c10::OptionalStreamGuard on(StreamRole role) const;
  Marker mark(StreamRole role) const;
  void wait(StreamRole role, const Marker& marker) const;
  /// What `later` is given from now on runs after what `earlier` has been given so far.
  void follow(StreamRole later, StreamRole earlier) const { wait(later, mark(earlier)); }
  static void block_host(const Marker& marker);
  c10::Stream stream(StreamRole role) const;

 private:
  c10::Device device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace shoal::fsdp
