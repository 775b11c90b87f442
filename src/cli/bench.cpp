#include "cli/bench.hpp"

#include <algorithm>
#include <cstdio>

#include "cli/text.hpp"
#include "cli/timing.hpp"
#include "shoal/backend/launch.hpp"

namespace shoal::cli {
namespace {

comm::DataType parse_dtype(const std::string& name) {
  if (name == "float16") return comm::DataType::Float16;
  return name == "bfloat16" ? comm::DataType::BFloat16 : comm::DataType::Float32;
}

/// Enough calls for a round to move 64 MiB.
std::size_t calls_per_round(std::size_t bytes) {
  return std::clamp<std::size_t>((std::size_t{64} << 20) / bytes, 2, 2000);
}

void print_heading(const comm::Description& group, const BenchOptions& options) {
  std::printf("# %s; %s in %s memory; median of %d rounds; every result is checked\n", summary(group).c_str(),
              options.dtype.c_str(), options.memory.c_str(), options.rounds);
  if (group.members.size() == 1) std::printf("# One rank only copies. Try: shoal run -n 2 shoal bench\n");
  std::printf("# %-16s %12s %12s %14s %14s\n", "op", "size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)");
}

}  // namespace

void bench(const BenchOptions& options) {
  const auto group = connect(read_launch(), {.group = {.eager = true}});
  const bool prints = group->rank() == 0;
  if (prints && !options.json) print_heading(group->describe(), options);
  // Held back until the end, so that a run that fails prints no half of a document.
  std::vector<std::string> json_rows;
  for (const std::size_t bytes : options.sizes) {
    for (const std::string& op : options.ops) {
      const Cell cell{op, bytes, parse_dtype(options.dtype), options.memory == "group"};
      const Timing timing = time_cell(*group, cell, options.rounds, calls_per_round(bytes));
      json_rows.push_back(R"(  {"op": ")" + op + R"(", "bytes": )" + std::to_string(bytes) + R"(, "us": )" +
                          std::to_string(timing.microseconds) + "}");
      if (!prints || options.json) continue;
      std::printf("  %-16s %12zu %12.2f %14.3f %14.3f\n", op.c_str(), bytes, timing.microseconds,
                  timing.algorithm_bandwidth, timing.bus_bandwidth);
      std::fflush(stdout);
    }
  }
  if (prints && options.json) std::printf("[\n%s\n]\n", join(json_rows, ",\n").c_str());
}

}  // namespace shoal::cli
