#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/fsdp/region.hpp"

namespace shoal::fsdp {

/// `local` has the region's shape. Either tensor may have any strides, dtype and device.
void copy_from_region(const at::Tensor& local, const at::Tensor& whole, const Region& region);
void copy_into_region(const at::Tensor& whole, const Region& region, const at::Tensor& local);
/// A contiguous copy.
at::Tensor take_region(const at::Tensor& whole, const Region& region);

}  // namespace shoal::fsdp
