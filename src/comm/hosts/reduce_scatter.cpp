// Reduce-scatter inside the host, then along each lane's routes, pipelined by window. Cost, with h hosts and b bytes in
// all: the agreement, then one hop for each level, in which a host sends and receives b (h - 1) / h in all. Between
// unequal hosts there is a hop more, and no link carries more than b.

#include <stdexcept>

#include "comm/choice.hpp"
#include "comm/hosts/lane_reducer.hpp"

namespace shoal::comm {

void reduce_scatter(Cluster& cluster, Watch& watch, const ExtentLists& inputs, const ExtentLists& output,
                    const WeightedFormula& weighted) {
  if (weighted.formula.one_by_one) throw std::invalid_argument("ranks are added one by one only within a host");
  const Formulas formulas(weighted);
  const std::size_t bytes = formulas.widen(bytes_in(inputs.all()));
  if (ride_on_agreement(bytes, 1, cluster.topology.hosts(), cluster.host.chunk_bytes)) {
    std::size_t before = 0;
    for (int member = 0; member < cluster.me; ++member) before += inputs.bytes(member);
    const Extent totals = agree(cluster, watch, inputs.all(), formulas);
    const Extent mine{totals.data + formulas.widen(before), formulas.widen(inputs.bytes(cluster.me))};
    cluster.combine(formulas.last, {{&mine, 1}}, output[0]);
    return;
  }
  const DataType leaf = agree_to_reduce(cluster, watch, formulas);

  ExtentLists outputs;
  for (int member = 0; member < inputs.size(); ++member) {
    outputs.open();
    if (member == cluster.me) outputs.add(output[0]);
  }
  const Routes& routes = cluster.routes_for(inputs);
  const std::size_t windows = cluster.windows_for(bytes, cluster.is_even(inputs));
  WindowCutter input_cutter(inputs, size_of(weighted.formula.input), windows);
  WindowCutter output_cutter(outputs, size_of(weighted.formula.output), windows);
  LaneReducer reducer(cluster, watch, routes, formulas, leaf, true);
  const auto step = [&](std::size_t index, int stage, Batch& batch) {
    if (stage == 0) {
      input_cutter.cut_next(cluster.workspace.window(index).inputs);
      output_cutter.cut_next(cluster.workspace.window(index).outputs);
    }
    reducer.step(index, stage, batch);
  };
  cluster.workspace.prepare(LaneReducer::stages(routes));
  cluster.exchanger.pipeline(watch, windows, LaneReducer::stages(routes), Pacing::Answered, step);
}

}  // namespace shoal::comm
