#include <utility>

#include "fsdp/model/microbatches.hpp"
#include "shoal/fsdp/microbatches.hpp"

namespace shoal {
namespace {

std::int64_t versions_of_buffers(const torch::nn::Module& module) {
  std::int64_t sum = 0;
  for (const at::Tensor& buffer : module.buffers())
    sum += buffer.defined() && !buffer.is_inference() ? buffer._version() : 0;
  return sum;
}

}  // namespace

MicrobatchRange::MicrobatchRange(ShardedModel model, std::int64_t count, std::uint64_t seed)
    : model_(std::move(model)),
      rounds_(std::make_unique<fsdp::Microbatches>(std::vector{&model_.engine()}, model_.trained_outside_units(),
                                                   model_.world(), count, seed)),
      buffer_versions_(versions_of_buffers(model_.module())) {}

MicrobatchRange::~MicrobatchRange() = default;

MicrobatchRange::Iterator MicrobatchRange::begin() {
  advance();
  return {this};
}

void MicrobatchRange::advance() {
  index_ = rounds_->next();
  if (index_ || versions_of_buffers(model_.module()) == buffer_versions_) return;
  TORCH_WARN_ONCE(
      "shoal: a microbatch has changed a buffer, as batch statistics do. Its values depend on the number of ",
      "ranks, and so does all that is computed from them.");
}

}  // namespace shoal
