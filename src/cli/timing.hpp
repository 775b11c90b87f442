#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "shoal/comm/communicator.hpp"

namespace shoal::cli {

/// The calls that can be timed. A round trip is a message from an even rank to the next, and back.
inline const std::vector<std::string> kOps = {"all_reduce", "all_gather",       "reduce_scatter", "broadcast",
                                              "reduce",     "gather",           "scatter",        "all_to_all",
                                              "barrier",    "async_all_reduce", "round_trip"};

/// One call at one size.
struct Cell {
  std::string op = "all_reduce";  ///< One of kOps.
  std::size_t bytes = 0;          ///< Of the full buffer. Each rank's block is rounded down, to at least one element.
  comm::DataType type = comm::DataType::Float32;  ///< Or Float16 or BFloat16.
  bool group_memory = false;
};

struct Timing {
  double microseconds = 0;
  /// In GB/s: the full buffer over the time, and that scaled to the least traffic that each rank's link must carry.
  double algorithm_bandwidth = 0;
  double bus_bandwidth = 0;
};

/// The median over `rounds` of the mean time of `calls` back-to-back calls. Throws on all ranks if any of them gets a
/// wrong result.
Timing time_cell(comm::Communicator& group, const Cell& cell, int rounds, std::size_t calls);

}  // namespace shoal::cli
