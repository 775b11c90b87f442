// One message for each pair of members with something to send, all at once, straight between the buffers.

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

void exchange_with_all(Cluster& cluster, Watch& watch, const ByteStreams& inputs, const ByteStreams& outputs) {
  std::vector<Leg> legs;
  // Each rank starts with the next one, so that they do not all send to rank 0 first.
  for (int distance = 1; distance < inputs.size(); ++distance) {
    const int member = (cluster.me + distance) % inputs.size();
    if (inputs.bytes(member) > 0) legs.push_back(send_to(member, inputs[member]));
    if (outputs.bytes(member) > 0) legs.push_back(receive_from(member, outputs[member]));
  }
  Cursor source(inputs[cluster.me]);
  Cursor target(outputs[cluster.me]);
  cluster.host.kernels.copy(target, source, inputs.bytes(cluster.me));
  cluster.exchanger.exchange(watch, legs);
}

}  // namespace shoal::comm
