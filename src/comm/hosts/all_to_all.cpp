// One message for each pair of members with something to send, all at once, straight between the buffers.

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

void exchange_with_all(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& outputs) {
  cluster.host.kernels.copy(outputs[cluster.me], inputs[cluster.me]);
  cluster.exchanger.pipeline(watch, 1, 2, Pacing::None, [&](std::size_t /*window*/, int stage, Batch& batch) {
    // Each rank starts with the next one, so that they do not all send to rank 0 first.
    for (int distance = 1; distance < inputs.size() && stage == 0; ++distance) {
      const int member = (cluster.me + distance) % inputs.size();
      batch.send_to(member).add(inputs[member]);
      batch.receive_from(member).add(outputs[member]);
    }
  });
}

}  // namespace shoal::comm
