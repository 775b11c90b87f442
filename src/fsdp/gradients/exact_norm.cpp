#include "fsdp/gradients/exact_norm.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>

#include "fsdp/runtime/collectives.hpp"

namespace shoal::fsdp {
namespace {

/// Of a double. The last bin is that of infinities and NaNs, and one more counts the NaNs.
constexpr std::int64_t kExponents = 2048;
constexpr int kFractionBits = 52;
constexpr int kKeptBits = 24;
constexpr int kExponentBias = 1023;
using Bins = std::array<std::int64_t, kExponents + 1>;

template <class T, class Power>
void add_powers(const at::Tensor& values, Power power, std::int64_t* total) {
  constexpr std::int64_t kGrain = 1 << 16;
  constexpr std::uint64_t kOne = std::uint64_t{1} << kFractionBits;
  constexpr int kDropped = kFractionBits + 1 - kKeptBits;
  const T* const data = values.const_data_ptr<T>();
  const auto add = [&](std::int64_t first, std::int64_t end, std::int64_t* bins) {
    for (std::int64_t index = first; index < end; ++index) {
      const double term = power(static_cast<double>(data[index]));
      const auto bits = std::bit_cast<std::uint64_t>(term);
      const auto kept = static_cast<std::int64_t>(((bits % kOne | kOne) + (1U << (kDropped - 1))) >> kDropped);
      bins[std::isnan(term) ? kExponents : bits >> kFractionBits] += kept;
    }
  };
  if (values.numel() <= kGrain) return add(0, values.numel(), total);
  std::mutex mutex;
  at::parallel_for(0, values.numel(), kGrain, [&](std::int64_t first, std::int64_t end) {
    Bins own{};
    add(first, end, own.data());
    const std::lock_guard lock(mutex);
    for (std::size_t bin = 0; bin < own.size(); ++bin) total[bin] += own[bin];
  });
}

template <class T>
void add_powers(const at::Tensor& values, double norm_type, std::int64_t* total) {
  const auto square = [](double x) { return x * x; };
  const auto power = [=](double x) { return std::pow(std::abs(x), norm_type); };
  norm_type == 2 ? add_powers<T>(values, square, total) : add_powers<T>(values, power, total);
}

}  // namespace

ExactNorm::ExactNorm(double norm_type) : norm_type_(norm_type), bins_(at::zeros({kExponents + 1}, c10::kLong)) {}

void ExactNorm::add(std::span<const at::Tensor> locals, std::span<const Group> groups) {
  const at::Tensor bins = at::zeros({kExponents + 1}, c10::kLong);
  for (const at::Tensor& local : locals) {
    const at::Tensor real = local.is_complex() ? local.to_dense().abs() : local.to_dense();
    if (real.scalar_type() == c10::kDouble) {
      add_powers<double>(real.contiguous(), norm_type_, bins.data_ptr<std::int64_t>());
    } else {
      add_powers<float>(real.to(c10::kFloat).contiguous(), norm_type_, bins.data_ptr<std::int64_t>());
    }
  }
  Collectives collectives(c10::kCPU);
  for (const Group& group : groups)
    collectives.wait(collectives.all_reduce(group, "find the norm of the gradients", bins));
  bins_.add_(bins);
}

double ExactNorm::value() const {
  const std::int64_t* const bins = bins_.const_data_ptr<std::int64_t>();
  double sum = bins[kExponents] > 0 ? std::numeric_limits<double>::quiet_NaN() : 0;
  // The first bin has the zeros.
  for (int exponent = 1; exponent < kExponents; ++exponent)
    sum += std::ldexp(static_cast<double>(bins[exponent]), exponent - kExponentBias - (kKeptBits - 1));
  return norm_type_ == 2 ? std::sqrt(sum) : std::pow(sum, 1 / norm_type_);
}

}  // namespace shoal::fsdp
