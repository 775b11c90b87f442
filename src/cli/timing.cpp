#include "cli/timing.hpp"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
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
        call_(describe()) {
    if (cell.op == "round_trip" && ranks_ < 2) throw std::invalid_argument("round_trip needs two ranks");
    for (std::size_t i = 0; i < full_; ++i) input()[i] = input_value(rank_, i);
  }

  Timing time(int rounds, std::size_t calls) {
    // All-reduce works in place, so it is timed on zeros, which cannot overflow.
    std::fill_n(output(), full_, Element(0.0F));
    std::vector<double> times;
    for (int round = 0; round < rounds; ++round) {
      group_.run(comm::Barrier{});
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t call = 0; call < calls; ++call) call_();
      const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
      times.push_back(elapsed.count() / static_cast<double>(calls));
    }
    check();
    std::ranges::sort(times);
    const double median = times[times.size() / 2];
    const double bandwidth = cell_.op == "barrier" ? 0 : static_cast<double>(full_ * sizeof(Element)) / median / 1e3;
    return {median, bandwidth, bandwidth * share_on_busiest_link()};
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

  bool reduces_in_place() const { return cell_.op.ends_with("all_reduce"); }
  bool has_partner() const { return (rank_ ^ 1) < ranks_; }

  double share_on_busiest_link() const {
    if (cell_.op == "round_trip") return 2;
    if (cell_.op == "broadcast" || cell_.op == "reduce") return ranks_ > 1 ? 1 : 0;
    return (reduces_in_place() ? 2 : 1) * static_cast<double>(ranks_ - 1) / static_cast<double>(ranks_);
  }

  template <typename Block>
  std::vector<Block> blocks_of(Element* data) const {
    std::vector<Block> blocks(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank) blocks[rank] = {data + rank * block_, block_};
    return blocks;
  }

  /// Rank 0 is the root.
  comm::Collective collective() {
    const comm::DataType type = cell_.type;
    const auto inputs = blocks_of<comm::ConstBlock>(input());
    const auto outputs = blocks_of<comm::Block>(output());
    if (cell_.op == "all_gather") return comm::AllGather{input(), output(), block_, type};
    if (cell_.op == "reduce_scatter") return comm::ReduceScatter{input(), output(), block_, type};
    if (cell_.op == "broadcast") return comm::Broadcast{rank_ == 0 ? input() : output(), full_, type};
    if (cell_.op == "reduce") return comm::Reduce{input(), output(), full_, type};
    if (cell_.op == "gather") return comm::Gather{inputs[0], outputs, type};
    if (cell_.op == "scatter") return comm::Scatter{inputs, outputs[0], type};
    if (cell_.op == "all_to_all") return comm::AllToAll{inputs, outputs, type};
    if (cell_.op == "barrier") return comm::Barrier{};
    return comm::AllReduce{output(), output(), full_, type};
  }

  void make_round_trip() {
    if (!has_partner()) return;
    const int partner = group_.rank() ^ 1;
    if (rank_ % 2 == 0) group_.send({input(), full_}, cell_.type, partner, 0).wait();
    group_.receive({output(), full_}, cell_.type, partner, 0).wait();
    if (rank_ % 2 == 1) group_.send({output(), full_}, cell_.type, partner, 0).wait();
  }

  std::function<void()> describe() {
    if (cell_.op == "round_trip") return [this] { make_round_trip(); };
    if (cell_.op == "async_all_reduce") return [this, call = collective()] { group_.start(call).wait(); };
    return [this, call = collective()] { group_.run(call); };
  }

  /// Whether the output has `count` elements from `offset` on that `expected` gives for 0, 1 and so on.
  template <typename Expected>
  bool output_has(std::size_t offset, std::size_t count, Expected expected) {
    bool right = true;
    for (std::size_t i = 0; i < count; ++i) right &= output()[offset + i] == expected(i);
    return right;
  }

  bool output_has_input(std::size_t offset, std::size_t count, std::size_t rank, std::size_t first) {
    return output_has(offset, count, [=](std::size_t i) { return input_value(rank, first + i); });
  }

  bool output_is_right() {
    const std::string& op = cell_.op;
    if (op == "barrier" || (rank_ != 0 && (op == "reduce" || op == "gather"))) return true;
    if (op == "broadcast") return rank_ == 0 || output_has_input(0, full_, 0, 0);
    if (op == "round_trip") return !has_partner() || output_has_input(0, full_, rank_ / 2 * 2, 0);
    if (op == "scatter") return output_has_input(0, block_, 0, rank_ * block_);
    if (op.ends_with("gather") || op == "all_to_all") {
      bool right = true;
      for (std::size_t rank = 0; rank < ranks_; ++rank)
        right &= output_has_input(rank * block_, block_, rank, op == "all_to_all" ? rank_ * block_ : 0);
      return right;
    }
    std::vector<float> sums(kPeriod);
    for (std::size_t i = 0; i < kPeriod; ++i) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) sums[i] += input_value(rank, i);
      sums[i] = Element(sums[i]);
    }
    const bool whole = op != "reduce_scatter";
    const std::size_t first = whole ? 0 : rank_ * block_;
    return output_has(0, whole ? full_ : block_, [&](std::size_t i) { return sums[(first + i) % kPeriod]; });
  }

  void check() {
    if (reduces_in_place()) {
      std::copy_n(input(), full_, output());
    } else {
      std::fill_n(output(), full_, Element(0.0F));
    }
    call_();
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
  std::function<void()> call_;
};

}  // namespace

Timing time_cell(comm::Communicator& group, const Cell& cell, int rounds, std::size_t calls) {
  if (cell.type == comm::DataType::Float16) return Trial<c10::Half>(group, cell).time(rounds, calls);
  if (cell.type == comm::DataType::BFloat16) return Trial<c10::BFloat16>(group, cell).time(rounds, calls);
  return Trial<float>(group, cell).time(rounds, calls);
}

}  // namespace shoal::cli
