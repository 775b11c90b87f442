#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "fsdp/model/model.hpp"
#include "shoal/backend/group.hpp"

namespace shoal::fsdp {

/// Deals a step's microbatches out in *rounds*, one to each rank, so that the gradients have the same bits on any
/// number of ranks. All ranks make the same calls.
///
/// Each shard adds a round's gradients to its sum one by one, in the order of the ranks and so of the indices. The sum
/// is divided at the end. A rank that has no microbatch in the last round replays rank 0's calls of the engine.
class Microbatches {
 public:
  /// The models have started, and outlive this. `plain` are parameters outside them, which only one rank may have.
  Microbatches(std::vector<Model*> models, std::vector<at::Tensor> plain, std::optional<Group> world,
               std::int64_t count, std::uint64_t seed);
  ~Microbatches() { end(); }
  Microbatches(const Microbatches&) = delete;
  Microbatches& operator=(const Microbatches&) = delete;

  /// Ends the last microbatch, and seeds torch's generators for the next. Nothing once the gradients are the mean.
  std::optional<std::int64_t> next();
  /// What the generators are seeded with.
  std::uint64_t seed_of(std::int64_t index) const;
  /// For a loop that is left early. It leaves the gradients undivided. Local.
  void end() noexcept;

 private:
  void end_round();
  void send(std::int64_t model, const Event& event);
  void replay();
  void scale_gradients(double factor) const;

  std::vector<Model*> models_;
  std::vector<at::Tensor> plain_;
  std::optional<Group> world_;
  c10::Device device_ = c10::kCPU;
  int rank_ = 0;
  int ranks_ = 1;
  std::int64_t count_;
  std::uint64_t seed_;
  /// The index that rank 0 has in the next round.
  std::int64_t next_first_ = 0;
  /// While this rank relays its events: the first of the ranks that have no microbatch.
  std::optional<int> first_idle_;
  std::uint64_t last_node_ = 0;
  /// With the states that they had outside.
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  bool has_ended_ = false;
};

}  // namespace shoal::fsdp
