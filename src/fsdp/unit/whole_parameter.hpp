#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/runtime/storages.hpp"
#include "fsdp/unit/parameter.hpp"

namespace shoal::fsdp {

/// The tensor that compute uses for a parameter. It has data only while it is attached, and notices what user code does
/// to it, so that the unit can pass that on to the shard or refuse it.
class WholeParameter {
 public:
  explicit WholeParameter(Parameter parameter);

  const Parameter& description() const { return given_; }
  const std::string& name() const { return given_.names.front(); }
  void rename(std::vector<std::string> names, const std::string& unit_title);
  /// The leaf that the modules hold.
  const at::Tensor& tensor() const { return given_.wrapper.defined() ? given_.wrapper : given_.tensor; }
  /// Makes a tensor subclass the leaf, in the place of the plain tensor that it is built around.
  void set_wrapper(at::Tensor wrapper);
  /// Whether its gradient may be placed otherwise than it is itself.
  bool adapts_gradient() const { return given_.outer && (given_.outer->gradient || given_.wrapper.defined()); }
  /// The engine's own alias of it, which stays in place when the user assigns to `.data`.
  const at::Tensor& values() const { return values_; }

  /// Gives it a dtype, a device and no data. If those are new, its earlier aliases stay behind.
  void reset(c10::ScalarType dtype, c10::Device device);
  void attach(const at::Tensor& base, std::int64_t byte_offset);
  void withdraw();
  /// Whether NumPy may hold its address, so that the memory must not serve anything else.
  bool is_exported() const;

  /// Between these two calls, a write goes to a private copy of the attached memory, unless NumPy has its address. The
  /// second drops that copy.
  void guard();
  void unguard();
  /// Whether it has values, and they lie elsewhere than in the memory that it was attached to.
  bool is_private() const;
  bool is_attached() const { return base_.defined(); }

  /// After a write between passes: keeps the values in a copy, which then serves in place of any memory that it is
  /// attached to. take_edit() returns that copy, once, and it then serves until it is withdrawn or dropped.
  void keep_edit();
  /// The same for a tensor that was assigned to `.data`, if there is one and it fits. Earlier aliases keep the old
  /// values, so the parameter has a new storage then.
  bool keep_assignment();
  bool has_edit() const { return is_edit_pending_; }
  bool is_edit_assigned() const { return is_edit_assigned_; }
  at::Tensor take_edit();
  void drop_edit();

  /// Whether its values were changed, by any route, since the last call. An assignment to `.data` is undone.
  bool take_written();
  /// Whether `.data` was assigned.
  bool is_assigned() const;
  /// Makes the tensor that was assigned to `.data` the attached one. Throws, and undoes the assignment, if it cannot
  /// be.
  void accept_assignment();
  /// Makes autograd refuse the graphs that saved the earlier values.
  void outdate();

  /// The value that the user has given requires_grad since set_requires_grad, if it is another.
  std::optional<bool> changed_requires_grad() const;
  void set_requires_grad(bool requires_grad);

 private:
  at::Tensor attached_memory() const;
  bool has_left_guarded_memory() const;
  bool assignment_fits() const;
  std::int64_t current_version() const;
  void look_for_writes();

  Parameter given_;
  std::string absence_message_;
  at::Tensor values_;
  /// What it is attached to, or undefined.
  at::Tensor base_;
  std::int64_t byte_offset_ = 0;
  std::unique_ptr<CopyOnWrite> guard_;
  at::Tensor edit_;
  bool is_edit_pending_ = false;
  bool is_edit_assigned_ = false;
  std::int64_t version_ = 0;
  bool written_ = false;
  bool requires_grad_;
};

}  // namespace shoal::fsdp
