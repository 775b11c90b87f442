#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/format/tensor.hpp"

/// Published files often lay weights out otherwise than the model does: an expert to a tensor, or three projections in
/// one. A *recipe* says how a tensor is put together from the elements of stored ones, its *sources*, so that any
/// range of it can be made without reading the rest.
namespace shoal::checkpoint {

struct Recipe {
  enum class Step : std::uint8_t {
    Source,  ///< The stored tensor called `source`.
    Zeros,
    View,  ///< The elements of the only input that `offset` and `strides` pick.
    Join,  ///< The inputs, one after another along `dimension`.
  };

  Step step = Step::Source;
  Shape shape;
  std::string source;
  std::vector<Recipe> inputs;
  std::int64_t offset = 0;
  Shape strides;
  std::size_t dimension = 0;

  std::int64_t elements() const;
  /// The steps of the kind Source, at any depth.
  std::vector<const Recipe*> sources() const;
};

/// Puts a range of a source's elements at `destination`.
using ReadSource = std::function<void(const std::string& source, Range range, char* destination)>;

/// Makes a range of the tensor, whose elements have `width` bytes, a portion at a time. It reads an element that is
/// not needed only if that lies less than a page from one that is.
void assemble(const Recipe& recipe, Range range, std::int64_t width, const ReadSource& read, const Sink& sink);

}  // namespace shoal::checkpoint
