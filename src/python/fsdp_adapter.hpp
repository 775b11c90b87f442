#pragma once

#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fsdp/unit/model_adapter.hpp"
#include "fsdp/unit/parameter.hpp"
#include "shoal/fsdp/controls.hpp"

// The engine's interfaces, on Python objects. The protocols in _C/fsdp.pyi give the types of those.
namespace shoal::python {

/// A weak reference that any thread may drop. The engine holds Python objects only through these, because the garbage
/// collector cannot see a cycle that runs through C++.
class WeakObject {
 public:
  explicit WeakObject(pybind11::handle object) : reference_(pybind11::weakref(object).release()) {}
  ~WeakObject();
  WeakObject(const WeakObject&) = delete;
  WeakObject& operator=(const WeakObject&) = delete;

  /// None if the object is gone. Needs the GIL.
  pybind11::object get() const { return reference_(); }
  /// Throws if the object is gone. Needs the GIL.
  pybind11::object require() const;

 private:
  pybind11::handle reference_;
};

/// Shows some of a unit's shards as DTensors, and swaps them with the whole parameters in the modules' dictionaries.
class PythonAdapter final : public fsdp::ModelAdapter {
 public:
  PythonAdapter(std::shared_ptr<WeakObject> unit, std::vector<std::size_t> parameters, std::vector<std::size_t> shards)
      : unit_(std::move(unit)), parameters_(std::move(parameters)), shards_(std::move(shards)) {}

  void refresh(std::span<Shard> shards, std::span<const void*> objects, bool trains) override;
  void expose(bool whole) override;
  void rewrap() override;
  at::Tensor wrap_gradient(fsdp::GradientOf holder, std::size_t index, const at::Tensor& local) override;
  fsdp::LocalGradient unwrap_gradient(fsdp::GradientOf holder, std::size_t index, const at::Tensor& gradient) override;
  bool is_reusable(const at::Tensor& wrapped, const at::Tensor& local) override;

 private:
  /// These need the GIL. The first is None, and the second empty, once the unit is gone.
  pybind11::object find(fsdp::GradientOf kind, std::size_t index) const;
  pybind11::list members() const;
  bool holds_all_places(const pybind11::list& members) const;

  std::shared_ptr<WeakObject> unit_;
  std::vector<std::size_t> parameters_;
  std::vector<std::size_t> shards_;
  bool exposed_ = false;
};

class PythonCodec final : public fsdp::Codec {
 public:
  explicit PythonCodec(pybind11::handle codec) : codec_(codec) {}

  std::vector<at::Tensor> encode() override;
  at::Tensor decode(const std::vector<at::Tensor>& joined, bool for_passes) override;
  void refill(bool present) override;

 private:
  WeakObject codec_;
};

/// It has finished when it returns.
class PythonCollective final : public CustomCollective {
 public:
  explicit PythonCollective(pybind11::handle collective)
      : name_(collective.attr("name").cast<std::string>()), collective_(collective) {}

  std::string name() const override { return name_; }
  at::Tensor allocate(std::int64_t numel, c10::ScalarType dtype, c10::Device device) override;
  c10::intrusive_ptr<c10d::Work> run(const at::Tensor& output, const at::Tensor& input, const Group& group) override;

 private:
  std::string name_;
  WeakObject collective_;
};

}  // namespace shoal::python
