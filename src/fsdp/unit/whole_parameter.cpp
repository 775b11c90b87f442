#include "fsdp/unit/whole_parameter.hpp"

#include <utility>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {

WholeParameter::WholeParameter(Parameter parameter)
    : given_(std::move(parameter)), requires_grad_(given_.tensor.requires_grad()) {
  // Parameters that were cut from one tensor have one counter, and are about to get memory of their own.
  given_.tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(given_.tensor._version()));
  if (given_.wrapper.defined()) set_wrapper(std::exchange(given_.wrapper, {}));
}

void WholeParameter::set_wrapper(at::Tensor wrapper) {
  wrapper.set_requires_grad(tensor().requires_grad());
  given_.tensor.set_requires_grad(false);
  given_.wrapper = std::move(wrapper);
  version_ = current_version();
}

std::int64_t WholeParameter::current_version() const {
  return given_.tensor._version() + (given_.wrapper.defined() ? given_.wrapper._version() : 0);
}

void WholeParameter::rename(std::vector<std::string> names, const std::string& unit_title) {
  given_.names = std::move(names);
  absence_message_ =
      c10::str("The weight '", name(), "' of ", unit_title, " is not present on this rank. It has data ",
               "only while its unit runs. Use it inside a call of the sharded model, or unshard the ", "model first.");
  if (values_.defined() && !base_.defined()) fsdp::withdraw(values_, absence_message_);
}

void WholeParameter::reset(c10::ScalarType dtype, c10::Device device) {
  guard_.reset();
  if (!values_.defined() || values_.scalar_type() != dtype || values_.device() != device)
    values_ = make_placeholder(values_.defined() ? values_.sizes() : given_.tensor.sizes(), dtype, device);
  base_.reset();
  tensor().mutable_grad().reset();
  repoint(given_.tensor, values_);
  fsdp::withdraw(values_, absence_message_);
  version_ = current_version();
}

void WholeParameter::attach(const at::Tensor& base, std::int64_t byte_offset) {
  guard_.reset();
  base_ = base;
  byte_offset_ = byte_offset;
  edit_.defined() ? fsdp::attach(values_, edit_, 0) : fsdp::attach(values_, base, byte_offset);
  watch_for_writes(values_, is_exported());
}

void WholeParameter::withdraw() {
  look_for_writes();
  guard_.reset();
  base_.reset();
  if (!is_edit_pending_) edit_.reset();
  is_exported();  // Forgets an export that has ended, so that the memory is let go.
  fsdp::withdraw(values_, absence_message_);
}

bool WholeParameter::is_exported() const { return fsdp::is_exported(values_.storage(), /*known=*/2); }

at::Tensor WholeParameter::attached_memory() const {
  return carve(base_, byte_offset_, values_.sizes(), values_.scalar_type());
}

void WholeParameter::guard() {
  if (guard_ || !base_.defined() || edit_.defined() || is_exported()) return;
  look_for_writes();
  guard_ = std::make_unique<CopyOnWrite>(values_);
}

void WholeParameter::unguard() {
  if (guard_) attach(at::Tensor(base_), byte_offset_);
}

bool WholeParameter::is_private() const { return edit_.defined() || has_left_guarded_memory(); }

bool WholeParameter::has_left_guarded_memory() const {
  return guard_ && values_.numel() > 0 && address_of(values_.storage()) != attached_memory().const_data_ptr();
}

void WholeParameter::keep_edit() {
  is_edit_pending_ = true;
  if (edit_.defined()) return;
  edit_ = values_.clone();
  attach(at::Tensor(base_), byte_offset_);
}

bool WholeParameter::keep_assignment() {
  if (!base_.defined() || !is_assigned() || !assignment_fits() || values_.numel() == 0) return false;
  if (address_of(given_.tensor.storage()) == nullptr || is_exported()) return false;
  const PlainOps plain;
  const at::Tensor assigned = given_.tensor.variable_data().clone(c10::MemoryFormat::Contiguous);
  guard_.reset();
  repoint(given_.tensor, assigned);
  if (values_.storage().use_count() > 1) move_to_private_memory(values_.storage());
  values_ = make_placeholder(assigned.sizes(), assigned.scalar_type(), assigned.device());
  repoint(given_.tensor, values_);
  edit_ = assigned;
  is_edit_pending_ = is_edit_assigned_ = true;
  attach(at::Tensor(base_), byte_offset_);
  return true;
}

at::Tensor WholeParameter::take_edit() {
  is_edit_assigned_ = false;
  return std::exchange(is_edit_pending_, false) ? edit_ : at::Tensor();
}

void WholeParameter::drop_edit() {
  is_edit_pending_ = is_edit_assigned_ = false;
  if (std::exchange(edit_, {}).defined() && base_.defined()) attach(at::Tensor(base_), byte_offset_);
}

bool WholeParameter::is_assigned() const {
  return !given_.tensor.has_storage() || !is_same_storage(given_.tensor.storage(), values_.storage()) ||
         !assignment_fits() || !fills_its_storage(given_.tensor);
}

bool WholeParameter::assignment_fits() const {
  return given_.tensor.layout() == c10::kStrided && given_.tensor.sizes() == values_.sizes() &&
         given_.tensor.dtype() == values_.dtype() && given_.tensor.device() == values_.device();
}

void WholeParameter::look_for_writes() {
  written_ |= std::exchange(version_, current_version()) != current_version();
  if (base_.defined() && !guard_) written_ |= was_written(values_);
  if (!has_left_guarded_memory() && !is_assigned()) return;
  const PlainOps plain;
  if (has_left_guarded_memory()) written_ |= !as_bytes(values_).equal(as_bytes(attached_memory()));
  if (!is_assigned()) return;
  const bool comparable = base_.defined() && assignment_fits() && address_of(given_.tensor.storage()) != nullptr;
  written_ |= !comparable || !as_bytes(given_.tensor.variable_data().contiguous()).equal(as_bytes(values_));
  repoint(given_.tensor, values_);
}

bool WholeParameter::take_written() {
  look_for_writes();
  if (base_.defined() && !guard_) watch_for_writes(values_, is_exported());
  return std::exchange(written_, false);
}

void WholeParameter::accept_assignment() {
  const bool fits = assignment_fits();
  const bool movable = fits && owns_its_memory(given_.tensor.storage()) && fills_its_storage(given_.tensor);
  if (!movable && !(fits && given_.tensor.storage().use_count() == 1)) {
    repoint(given_.tensor, values_);
    TORCH_CHECK(false, "Forward assigned a tensor to the data of '", name(), "' that ",
                fits ? "shares its memory with another. Assign a clone."
                     : "has another shape, dtype or device. Change those outside forward.");
  }
  const at::Tensor assigned = given_.tensor.variable_data();
  // What autograd saved before the assignment keeps the values that it saw.
  if (values_.storage().use_count() > 1) move_to_private_memory(values_.storage());
  carve(base_, byte_offset_, assigned.sizes(), assigned.scalar_type()).copy_(assigned);
  values_ = movable ? tensor_over(assigned.storage(), assigned.sizes(), assigned.scalar_type())
                    : make_placeholder(assigned.sizes(), assigned.scalar_type(), assigned.device());
  repoint(given_.tensor, values_);
  attach(base_, byte_offset_);
  written_ = true;
}

void WholeParameter::outdate() {
  const std::int64_t before = current_version();
  tensor().unsafeGetTensorImpl()->bump_version();
  version_ += current_version() - before;
}

std::optional<bool> WholeParameter::changed_requires_grad() const {
  return tensor().requires_grad() != requires_grad_ ? std::optional(!requires_grad_) : std::nullopt;
}

void WholeParameter::set_requires_grad(bool requires_grad) {
  requires_grad_ = requires_grad;
  if (tensor().requires_grad() != requires_grad) tensor().set_requires_grad(requires_grad);
}

}  // namespace shoal::fsdp
