#pragma once

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "shoal/comm/types.hpp"

/// The collectives, as plain descriptions that Communicator::run and Communicator::start carry out.
///
/// Counts are in elements. Buffers are contiguous and need no alignment. An input is never written unless it is also
/// an output, and may overlap an output only in the ways stated here.
namespace shoal::comm {

struct Block {
  void* data = nullptr;
  std::size_t count = 0;
};

struct ConstBlock {
  const void* data = nullptr;
  std::size_t count = 0;
};

/// Writes before a barrier to memory from Communicator::allocate_shared are visible to all ranks of the host after it.
struct Barrier {};

struct Broadcast {
  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::Byte;
  int root = 0;
};

/// `input` may equal `output`.
struct AllReduce {
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  DataType type = DataType::Float32;
  Reduction reduction;
};

/// `output` is used on the root alone, where it may equal `input`.
struct Reduce {
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  DataType type = DataType::Float32;
  Reduction reduction;
  int root = 0;
};

/// `input` has `count` elements and `output` that many for each rank. `input` may be this rank's block of `output`.
struct AllGather {
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  DataType type = DataType::Byte;
};

/// `output` has `count` elements and `input` that many for each rank. `output` may be this rank's block of `input`.
struct ReduceScatter {
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  DataType type = DataType::Float32;
  Reduction reduction;
};

/// Any number of all-gathers as one call, with blocks of any size at any address.
struct AllGatherList {
  struct Part {
    const void* input = nullptr;  ///< As long as this rank's block of `outputs`, which it may equal.
    std::vector<Block> outputs;   ///< One for each rank.
    DataType type = DataType::Byte;
  };
  std::vector<Part> parts;
};

/// Any number of all-gathers in place, in memory from Communicator::allocate_shared. A part is one equal block for each
/// rank, and each rank has written its own. A host receives every other host's blocks once, and nothing is copied
/// inside it. The call is also a Barrier.
struct AllGatherShared {
  std::vector<Block> parts;  ///< In bytes.
};

/// An all-gather in which a rank knows only the size of its own block.
struct AllGatherAnySize {
  /// One for each rank. This rank's is not read before the earlier calls have ended, and the call fills the others.
  std::vector<std::vector<std::byte>>* blocks = nullptr;
};

/// Any number of reduce-scatters as one call, with blocks of any size at any address.
struct ReduceScatterList {
  struct Part {
    std::vector<ConstBlock> inputs;  ///< One for each rank. Null data with a count stands for zeros.
    void* output = nullptr;          ///< As long as this rank's block of `inputs`, which it may equal.
    bool accumulate = false;         ///< Add the result to the output. Ranks may differ in this.
  };
  std::vector<Part> parts;
  DataType type = DataType::Float32;
  Reduction reduction;
  /// Multiplies the result of a floating reduction before it is rounded.
  double scale = 1.0;
  /// Float16, BFloat16, Float32 and Float64 inputs can each give any of those types. By default, `type`.
  std::optional<DataType> output_type;
  /// Adds the ranks' inputs to the output one after another, and rounds to its type each time. Several calls then give
  /// the bits of one with more ranks. It takes a plain floating sum with no factors, on one host.
  bool one_by_one = false;
};

/// `outputs` is used on the root alone and has one block for each rank, of any size.
struct Gather {
  ConstBlock input;
  std::vector<Block> outputs;
  DataType type = DataType::Byte;
  int root = 0;
};

/// `inputs` is used on the root alone and has one block for each rank, of any size.
struct Scatter {
  std::vector<ConstBlock> inputs;
  Block output;
  DataType type = DataType::Byte;
  int root = 0;
};

/// Rank i's `inputs[j]` goes to rank j's `outputs[i]`. Blocks may have any size.
struct AllToAll {
  std::vector<ConstBlock> inputs;
  std::vector<Block> outputs;
  DataType type = DataType::Byte;
};

using Collective = std::variant<Barrier, Broadcast, AllReduce, Reduce, AllGather, ReduceScatter, AllGatherList,
                                ReduceScatterList, Gather, Scatter, AllToAll, AllGatherShared, AllGatherAnySize>;

}  // namespace shoal::comm
