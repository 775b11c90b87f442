#include "comm/group/plan.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "comm/hash.hpp"

namespace shoal::comm {
namespace {

bool is_floating(DataType type) { return type >= DataType::Float16; }
bool is_castable(DataType type) { return type >= DataType::Float16 && type <= DataType::Float64; }

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

bool overlap(const Extent& a, const Extent& b) {
  return a.bytes > 0 && b.bytes > 0 && a.data && b.data && a.data < b.data + b.bytes && b.data < a.data + a.bytes;
}

void require_apart_or(const Extent& part, const Extent& whole, std::size_t offset) {
  require(!overlap(part, whole) || part.data == whole.data + offset,
          "the input and the output overlap, and not as an in-place call");
}

/// Whether an extent marked true overlaps one marked false.
bool kinds_overlap(std::vector<std::pair<Extent, bool>> extents) {
  std::ranges::sort(extents, {}, [](const auto& entry) { return entry.first.data; });
  std::array<Extent, 2> furthest;
  for (const auto& [extent, kind] : extents) {
    if (overlap(extent, furthest[kind ? 0 : 1])) return true;
    Extent& same = furthest[kind ? 1 : 0];
    if (extent.bytes > 0 && extent.data + extent.bytes > same.data + same.bytes) same = extent;
  }
  return false;
}

std::size_t checked_product(std::size_t a, std::size_t b) {
  std::size_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= PTRDIFF_MAX, "the count is too large for any buffer");
  return product;
}

class Planner {
 public:
  Planner(CallPlan& plan, const Members& members) : plan_(plan), signature_(plan.signature), members_(members) {}

  void operator()(const Barrier& /*call*/) {}

  void operator()(const Broadcast& call) {
    begin_move(CallKind::Broadcast, call.type, call.count);
    set_root(call.root);
    const Extent data = checked_extent(call.data, call.count, call.type);
    plan_.inputs.open().add(is_root() ? data : Extent());
    add_for_root(plan_.outputs, data);
  }

  void operator()(const AllReduce& call) {
    begin(CallKind::AllReduce, call.type, call.count);
    set_reduction(call.reduction, call.type, 1.0);
    const Extent input = checked_extent(call.input, call.count, call.type);
    const Extent output = checked_extent(call.output, call.count, call.type);
    require_apart_or(input, output, 0);
    plan_.inputs.open().add(input);
    plan_.outputs.open().add(output);
  }

  void operator()(const Reduce& call) {
    begin(CallKind::Reduce, call.type, call.count);
    set_reduction(call.reduction, call.type, 1.0);
    set_root(call.root);
    const Extent input = checked_extent(call.input, call.count, call.type);
    const Extent output = is_root() ? checked_extent(call.output, call.count, call.type) : Extent();
    require_apart_or(input, output, 0);
    add_for_root(plan_.inputs, input);
    plan_.outputs.open().add(output);
  }

  void operator()(const AllGather& call) {
    begin_move(CallKind::AllGather, call.type, call.count);
    add_even(plan_.inputs, call.input, plan_.outputs, call.output);
  }

  void operator()(const ReduceScatter& call) {
    begin(CallKind::ReduceScatter, call.type, call.count);
    set_reduction(call.reduction, call.type, 1.0);
    add_even(plan_.outputs, call.output, plan_.inputs, call.input);
  }

  void operator()(const AllGatherList& call) {
    begin_move(CallKind::AllGather, call.parts.empty() ? DataType::Byte : call.parts.front().type, 0);
    sign_sizes(call.parts, &AllGatherList::Part::outputs, [](const auto& part) { return part.type; });
    plan_.inputs.open();
    for (const AllGatherList::Part& part : call.parts) {
      plan_.inputs.add(checked_extent(part.input, part.outputs[members_.me].count, part.type));
    }
    for (int member = 0; member < members_.size(); ++member) {
      plan_.outputs.open();
      for (const AllGatherList::Part& part : call.parts) plan_.outputs.add(extent_of(part.outputs[member], part.type));
    }
  }

  void operator()(const AllGatherShared& call) {
    begin(CallKind::AllGatherShared, DataType::Byte, 0);
    signature_.parts = call.parts.size();
    plan_.inputs.open();
    for (const Block& part : call.parts) {
      require(part.count % members_.size() == 0, "a part must have one equal block for each rank");
      plan_.inputs.add(extent_of(part, DataType::Byte));
      signature_.count += part.count / members_.size();
    }
    for (int member = 0; member < members_.size(); ++member) {
      plan_.outputs.open();
      for (const Extent& part : plan_.inputs.all()) {
        const std::size_t block = part.bytes / members_.size();
        plan_.outputs.add({part.data + member * block, block});
      }
    }
  }

  void operator()(const AllGatherAnySize& call) {
    begin(CallKind::AllGatherAnySize, DataType::Byte, 0);
    require(call.blocks && std::ssize(*call.blocks) == members_.size(), "a list must have one block for each rank");
    plan_.blocks = call.blocks;
  }

  void operator()(const ReduceScatterList& call) {
    begin(CallKind::ReduceScatter, call.type, 0);
    const DataType output_type = call.output_type.value_or(call.type);
    set_reduction(call.reduction, output_type, call.scale);
    require(!call.one_by_one || (call.reduction.op == ReduceOp::Sum && call.reduction.premultiply == 1.0 &&
                                 call.scale == 1.0 && is_castable(output_type)),
            "only a floating sum with no factors can be added one by one");
    plan_.weighted.formula.one_by_one = call.one_by_one;
    sign_sizes(call.parts, &ReduceScatterList::Part::inputs, [&](const auto& /*part*/) { return call.type; });
    plan_.outputs.open();
    for (const ReduceScatterList::Part& part : call.parts) {
      require(!part.accumulate || is_castable(output_type),
              "only an output of a floating type of 16 bits or more can accumulate");
      Extent output = checked_extent(part.output, part.inputs[members_.me].count, output_type);
      output.accumulate = part.accumulate;
      plan_.outputs.add(output);
    }
    for (int member = 0; member < members_.size(); ++member) {
      plan_.inputs.open();
      for (const ReduceScatterList::Part& part : call.parts) {
        const ConstBlock& block = part.inputs[member];
        plan_.inputs.add(block.data ? extent_of(block, call.type)
                                    : Extent{nullptr, checked_product(block.count, size_of(call.type))});
      }
    }
  }

  void operator()(const Gather& call) {
    begin_move(CallKind::Gather, call.type, 0);
    set_root(call.root);
    add_for_root(plan_.inputs, extent_of(call.input, call.type));
    add_blocks(plan_.outputs, call.outputs, is_root());
  }

  void operator()(const Scatter& call) {
    begin_move(CallKind::Scatter, call.type, 0);
    set_root(call.root);
    add_blocks(plan_.inputs, call.inputs, is_root());
    add_for_root(plan_.outputs, extent_of(call.output, call.type));
  }

  void operator()(const AllToAll& call) {
    begin_move(CallKind::AllToAll, call.type, 0);
    add_blocks(plan_.inputs, call.inputs, true);
    add_blocks(plan_.outputs, call.outputs, true);
    std::vector<std::pair<Extent, bool>> buffers;
    for (int member = 0; member < members_.size(); ++member) {
      const Extent input = extent_of(call.inputs[member], call.type);
      const Extent output = extent_of(call.outputs[member], call.type);
      buffers.emplace_back(input, false);
      if (member != members_.me || input.data != output.data) buffers.emplace_back(output, true);
    }
    require(!kinds_overlap(std::move(buffers)), "an all-to-all's inputs and outputs must not overlap");
  }

 private:
  template <class AnyBlock>
  static Extent extent_of(const AnyBlock& block, DataType type) {
    return checked_extent(block.data, block.count, type);
  }

  bool is_root() const { return plan_.root == members_.me; }

  void begin(CallKind kind, DataType type, std::size_t count) {
    signature_.kind = kind;
    signature_.type = type;
    signature_.count = count;
  }

  /// For a call that does no arithmetic.
  void begin_move(CallKind kind, DataType type, std::size_t count) {
    begin(kind, type, count);
    if (members_.permissive) signature_.bytes = count * size_of(type);
  }

  void set_root(int root) {
    check_member(root, members_, "root");
    plan_.root = root;
    signature_.root = members_.names[root];
  }

  void set_reduction(const Reduction& reduction, DataType output, double scale) {
    const DataType type = signature_.type;
    if (!can_reduce(type, reduction.op)) {
      throw std::invalid_argument(std::string(to_string(reduction.op)) + " is not defined for " +
                                  std::string(to_string(type)));
    }
    const bool scalable = is_floating(type) && reduction.op <= ReduceOp::Average;
    require(scalable || (reduction.premultiply == 1.0 && scale == 1.0),
            "a factor needs a SUM or AVG of a floating type");
    require(output == type || (is_castable(type) && is_castable(output)),
            "only floating types of 16 bits or more can be cast");
    signature_.op = reduction.op;
    signature_.scale = scale;
    const int divisor = reduction.op == ReduceOp::Average ? members_.size() : 1;
    plan_.weighted = {{type, output, reduction.op, divisor, scale}, reduction.premultiply};
  }

  void add_for_root(ExtentLists& lists, const Extent& extent) const {
    for (int member = 0; member < members_.size(); ++member) lists.open().add(member == plan_.root ? extent : Extent());
  }

  template <class AnyBlock>
  void add_blocks(ExtentLists& lists, const std::vector<AnyBlock>& blocks, bool used) const {
    require(!used || std::ssize(blocks) == members_.size(), "a list must have one block for each rank");
    for (int member = 0; member < members_.size(); ++member) {
      lists.open().add(used ? extent_of(blocks[member], signature_.type) : Extent());
    }
  }

  void add_even(ExtentLists& one, const void* block_data, ExtentLists& each, const void* whole_data) const {
    const Extent block = checked_extent(block_data, signature_.count, signature_.type);
    const Extent whole =
        checked_extent(whole_data, checked_product(signature_.count, members_.size()), signature_.type);
    require_apart_or(block, whole, members_.me * block.bytes);
    one.open().add(block);
    for (int member = 0; member < members_.size(); ++member)
      each.open().add({whole.data + member * block.bytes, block.bytes});
  }

  /// A list of one even part gets the same signature as the plain call.
  template <class Part, class Blocks, class TypeOf>
  void sign_sizes(const std::vector<Part>& parts, Blocks Part::*blocks, TypeOf type_of) {
    Hash hash;
    std::uint64_t bytes = 0;
    for (const Part& part : parts) {
      require(std::ssize(part.*blocks) == members_.size(), "a list must have one block for each rank");
      const std::size_t element = size_of(type_of(part));
      if (!signature_.bytes) hash.add(static_cast<std::uint64_t>(type_of(part)));
      for (const auto& block : part.*blocks) {
        hash.add(block.count * element);
        bytes += block.count * element;
        signature_.count += block.count;
        signature_.uneven = signature_.uneven || block.count != (part.*blocks).front().count;
      }
    }
    if (!signature_.uneven) signature_.count /= members_.size();
    if (signature_.bytes) signature_.bytes = signature_.uneven ? bytes : bytes / members_.size();
    signature_.parts = parts.size();
    if (parts.size() != 1 || signature_.uneven) signature_.layout = hash.value();
  }

  CallPlan& plan_;
  Signature& signature_;
  const Members& members_;
};

}  // namespace

void make_plan(CallPlan& plan, CallKind kind, std::string_view label) {
  static const auto* const blank = new Signature;  // A copy keeps the label's capacity. Calls may outlast statics.
  plan.signature = *blank;
  plan.signature.kind = kind;
  if (!label.empty()) plan.signature.label = label;
  thread_local const bool is_second_thread = gettid() != getpid();
  plan.signature.from_second_thread = is_second_thread;
  plan.inputs.clear();
  plan.outputs.clear();
  plan.root = -1;
}

void make_plan(CallPlan& plan, const Collective& collective, std::string_view label, const Members& members) {
  make_plan(plan, CallKind::Barrier, label);
  std::visit(Planner(plan, members), collective);
}

Extent checked_extent(const void* data, std::size_t count, DataType type) {
  require(data || count == 0, "a buffer with elements has a null address");
  return {static_cast<std::byte*>(const_cast<void*>(data)), checked_product(count, size_of(type))};
}

void check_member(int member, const Members& members, const char* role) {
  if (member >= 0 && member < members.size()) return;
  throw std::invalid_argument(std::string("the ") + role + " is " + std::to_string(member) + ", but the group has " +
                              std::to_string(members.size()) + " ranks");
}

}  // namespace shoal::comm
