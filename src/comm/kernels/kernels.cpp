#include "comm/kernels/kernels.hpp"

namespace shoal::comm {

DataType component_of(DataType type) {
  switch (type) {
    case DataType::Complex32:
      return DataType::Float16;
    case DataType::Complex64:
      return DataType::Float32;
    case DataType::Complex128:
      return DataType::Float64;
    default:
      return type;
  }
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found = {&kBaselineKernels};
#if defined(SHOAL_X86_KERNELS)
  // Every processor with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2")) found.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) found.push_back(&kAvx512Kernels);
#endif
  return found;
}

DataType accumulator_of(DataType type, ReduceOp op) {
  switch (type) {
    case DataType::Float16:
    case DataType::BFloat16:
    case DataType::Float8E4M3:
    case DataType::Float8E5M2:
    case DataType::Float8E4M3Fnuz:
    case DataType::Float8E5M2Fnuz:
      return DataType::Float32;
    case DataType::Complex32:
      return DataType::Complex64;
    case DataType::Int8:
    case DataType::UInt8:
    case DataType::Int16:
    case DataType::UInt16:
    case DataType::Int32:
    case DataType::UInt32:
      // An average always fits its type, so the sum on the way to it must not wrap.
      return op == ReduceOp::Average ? DataType::Int64 : type;
    default:
      return type;
  }
}

void reduce(const Kernels& kernels, const Formula& formula, const Operands& operands) {
  if (kernels.try_reduce(formula, operands)) return;
  if (component_of(formula.input) == formula.input || formula.op == ReduceOp::Product) {
    reduce_scalar(formula, operands);
    return;
  }
  Formula by_component = formula;
  by_component.input = component_of(formula.input);
  by_component.output = component_of(formula.output);
  Operands components = operands;
  components.count *= 2;
  reduce(kernels, by_component, components);
}

}  // namespace shoal::comm
