#include "backend/runtime/convert.hpp"

#include <c10/util/Exception.h>

#include <stdexcept>

#include "backend/runtime/refusal.hpp"

namespace shoal::backend {
namespace {

comm::ReduceOp to_reduce_op(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
      return comm::ReduceOp::Sum;
    case c10d::ReduceOp::AVG:
      return comm::ReduceOp::Average;
    case c10d::ReduceOp::PRODUCT:
      return comm::ReduceOp::Product;
    case c10d::ReduceOp::MIN:
      return comm::ReduceOp::Min;
    case c10d::ReduceOp::MAX:
      return comm::ReduceOp::Max;
    case c10d::ReduceOp::BAND:
      return comm::ReduceOp::BitAnd;
    case c10d::ReduceOp::BOR:
      return comm::ReduceOp::BitOr;
    case c10d::ReduceOp::BXOR:
      return comm::ReduceOp::BitXor;
    default:
      refuse("This ReduceOp names no reduction.");
  }
}

double premultiplier(const c10d::ReduceOp& op) {
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  SHOAL_CHECK_ARGUMENT(factor != nullptr, "PREMUL_SUM needs a factor.");
  return factor->tensor_factor.defined() ? factor->tensor_factor.item<double>() : factor->double_factor;
}

}  // namespace

comm::DataType to_data_type(at::ScalarType dtype) {
  using comm::DataType;
  // clang-format off
  switch (dtype) {
    case at::kBool: return DataType::Bool;
    case at::kChar: return DataType::Int8;
    case at::kByte: return DataType::UInt8;
    case at::kShort: return DataType::Int16;
    case at::kUInt16: return DataType::UInt16;
    case at::kInt: return DataType::Int32;
    case at::kUInt32: return DataType::UInt32;
    case at::kLong: return DataType::Int64;
    case at::kUInt64: return DataType::UInt64;
    case at::kHalf: return DataType::Float16;
    case at::kBFloat16: return DataType::BFloat16;
    case at::kFloat: return DataType::Float32;
    case at::kDouble: return DataType::Float64;
    case at::kComplexHalf: return DataType::Complex32;
    case at::kComplexFloat: return DataType::Complex64;
    case at::kComplexDouble: return DataType::Complex128;
    case at::kFloat8_e4m3fn: return DataType::Float8E4M3;
    case at::kFloat8_e5m2: return DataType::Float8E5M2;
    case at::kFloat8_e4m3fnuz: return DataType::Float8E4M3Fnuz;
    case at::kFloat8_e5m2fnuz: return DataType::Float8E5M2Fnuz;
    default: return DataType::Byte;
  }
  // clang-format on
}

comm::Reduction to_reduction(const c10d::ReduceOp& op, at::ScalarType dtype) {
  comm::Reduction reduction{.op = to_reduce_op(op.op_)};
  const comm::DataType type = to_data_type(dtype);
  SHOAL_CHECK_ARGUMENT(type != comm::DataType::Byte && comm::can_reduce(type, reduction.op), "Tensors of dtype ", dtype,
                       " cannot be reduced by ", comm::to_string(reduction.op), ".");
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    SHOAL_CHECK_ARGUMENT(at::isFloatingType(dtype) || at::isComplexType(dtype),
                         "PREMUL_SUM needs a floating dtype, but this tensor has ", dtype, ".");
    reduction.premultiply = premultiplier(op);
  }
  return reduction;
}

std::exception_ptr current_exception_for_torch() {
  try {
    throw;
  } catch (const comm::Error& error) {
    return to_exception(error);
  } catch (const std::invalid_argument& error) {
    try {
      refuse(error.what());
    } catch (...) {
      return std::current_exception();
    }
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace shoal::backend
