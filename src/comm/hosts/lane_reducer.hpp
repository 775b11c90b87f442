#pragma once

#include <cstddef>
#include <vector>

#include "comm/hosts/cluster.hpp"

namespace shoal::comm {

/// The stages of a pipeline that leave each member with the total of its list of a window's inputs. They write the
/// member's list of the window's outputs.
///
///   0                 sum inside the host, into lanes; trade along the lowest level
///   1 to levels - 1   sum what came; trade along the next level
///   levels            sum what came; hand delegations back
///   levels + 1        hand totals to the ranks that lead no lane
class LaneReducer {
 public:
  /// The hosts' own sums travel as `leaf`. If no host may delegate and only leaders have inputs, the last stage has
  /// nothing to do.
  LaneReducer(Cluster& cluster, Watch& watch, const Routes& routes, const Formulas& formulas, DataType leaf,
              bool may_delegate)
      : cluster_(cluster),
        watch_(watch),
        routes_(routes),
        formulas_(formulas),
        leaf_(leaf),
        may_delegate_(may_delegate) {}

  static int stages(const Routes& routes) { return static_cast<int>(routes.size()) + 2; }
  void step(std::size_t index, int stage, Batch& batch);

 private:
  using Buffers = Workspace::Buffers;

  void sum_inside_host(Window& window, Buffers& buffers);
  void trade(Window& window, const Level& level, Buffers& buffers, Batch& batch);
  void sum_level(const Window& window, const Level& level, const Formula& last, ExtentList output);
  void keep_sums(Window& window, const Level& level, Buffers& buffers);
  void finish_block(Window& window, Buffers& buffers, Batch& batch);
  void deliver(const Window& window);
  bool only_leaders_have_inputs(const Window& window) const;
  DataType type_at(const Level& level) const { return &level == &routes_.front() ? leaf_ : formulas_.accumulator; }

  Cluster& cluster_;
  Watch& watch_;
  const Routes& routes_;
  const Formulas& formulas_;
  DataType leaf_;
  bool may_delegate_;

  std::vector<std::size_t> sizes_;
  std::vector<Extent> places_;
  std::vector<ExtentList> sums_;
  std::vector<int> rooms_;
};

}  // namespace shoal::comm
