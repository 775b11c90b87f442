#include "cli/timing.hpp"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

namespace shoal::cli {
namespace {

// Inputs are small integers, whose sums are exact in fp32. They repeat with a prime period, so that data at a wrong
// offset or from a wrong rank shows.
constexpr std::size_t kPeriod = 251;

float input_value(std::size_t rank, std::size_t index) { return static_cast<float>((index + 7 * rank) % kPeriod + 1); }

template <typename Element>
class Trial {
 public:
  Trial(comm::Communicator& group, const Cell& cell)
      : group_(group),
        cell_(cell),
        rank_(static_cast<std::size_t>(group.rank())),
        ranks_(static_cast<std::size_t>(group.size())),
        block_(std::max<std::size_t>(cell.bytes / sizeof(Element) / ranks_, 1)),
        full_(block_ * ranks_),
        input_(allocate()),
        output_(allocate()),
        collective_(describe()) {
    for (std::size_t i = 0; i < full_; ++i) input()[i] = input_value(rank_, i);
  }

  Timing time(int rounds, std::size_t calls) {
    // All-reduce works in place, so it is timed on zeros, which cannot overflow.
    std::fill_n(output(), full_, Element(0.0F));
    std::vector<double> times;
    for (int round = 0; round < rounds; ++round) {
      group_.run(comm::Barrier{});
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t call = 0; call < calls; ++call) group_.run(collective_);
      const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
      times.push_back(elapsed.count() / static_cast<double>(calls));
    }
    check();
    std::ranges::sort(times);
    const double median = times[times.size() / 2];
    const double bandwidth = static_cast<double>(full_ * sizeof(Element)) / median / 1e3;
    const double passes = cell_.op == "all_reduce" ? 2 : 1;
    return {median, bandwidth, bandwidth * passes * static_cast<double>(ranks_ - 1) / static_cast<double>(ranks_)};
  }

 private:
  Element* input() { return static_cast<Element*>(input_.get()); }
  Element* output() { return static_cast<Element*>(output_.get()); }

  std::shared_ptr<void> allocate() {
    if (cell_.group_memory) return group_.allocate(full_ * sizeof(Element));
    void* memory = std::malloc(full_ * sizeof(Element));
    if (memory == nullptr) throw std::runtime_error("no memory for " + std::to_string(cell_.bytes) + " bytes");
    return {memory, std::free};
  }

  comm::Collective describe() {
    if (cell_.op == "all_gather") return comm::AllGather{input(), output(), block_, cell_.type};
    if (cell_.op == "reduce_scatter") return comm::ReduceScatter{input(), output(), block_, cell_.type};
    return comm::AllReduce{output(), output(), full_, cell_.type};
  }

  bool output_is_right() {
    bool right = true;
    if (cell_.op == "all_gather") {
      for (std::size_t rank = 0; rank < ranks_; ++rank) {
        for (std::size_t i = 0; i < block_; ++i) right &= output()[rank * block_ + i] == input_value(rank, i);
      }
      return right;
    }
    std::vector<float> sums(kPeriod);
    for (std::size_t i = 0; i < kPeriod; ++i) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) sums[i] += input_value(rank, i);
      sums[i] = Element(sums[i]);
    }
    const bool whole = cell_.op == "all_reduce";
    const std::size_t first = whole ? 0 : rank_ * block_;
    for (std::size_t i = 0; i < (whole ? full_ : block_); ++i) right &= output()[i] == sums[(first + i) % kPeriod];
    return right;
  }

  void check() {
    if (cell_.op == "all_reduce") {
      std::copy_n(input(), full_, output());
    } else {
      std::fill_n(output(), full_, Element(0.0F));
    }
    group_.run(collective_);
    int wrong_rank = output_is_right() ? -1 : group_.rank();
    group_.run(comm::AllReduce{&wrong_rank, &wrong_rank, 1, comm::DataType::Int32, {comm::ReduceOp::Max}});
    if (wrong_rank < 0) return;
    throw std::runtime_error(cell_.op + " of " + std::to_string(cell_.bytes) + " bytes gave a wrong result on rank " +
                             std::to_string(wrong_rank));
  }

  comm::Communicator& group_;
  const Cell& cell_;
  std::size_t rank_;
  std::size_t ranks_;
  std::size_t block_;
  std::size_t full_;
  std::shared_ptr<void> input_;
  std::shared_ptr<void> output_;
  comm::Collective collective_;
};

}  // namespace

Timing time_cell(comm::Communicator& group, const Cell& cell, int rounds, std::size_t calls) {
  if (cell.type == comm::DataType::Float16) return Trial<c10::Half>(group, cell).time(rounds, calls);
  if (cell.type == comm::DataType::BFloat16) return Trial<c10::BFloat16>(group, cell).time(rounds, calls);
  return Trial<float>(group, cell).time(rounds, calls);
}

}  // namespace shoal::cli
