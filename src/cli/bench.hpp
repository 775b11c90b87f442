#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace shoal::cli {

struct BenchOptions {
  std::vector<std::string> ops{"all_reduce", "all_gather", "reduce_scatter"};
  std::vector<std::size_t> sizes{8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20};
  std::string dtype = "float32";
  std::string memory = "ordinary";
  int rounds = 7;
  bool json = false;
};

/// Times collectives on the launcher's job. Rank 0 prints the results.
void bench(const BenchOptions& options);

}  // namespace shoal::cli
