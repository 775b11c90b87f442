#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/work/work.hpp"

namespace shoal::backend {
namespace {

class Batch final : public c10d::Work {
 public:
  Batch(std::vector<c10::intrusive_ptr<c10d::Work>> parts, std::vector<at::Tensor> results)
      : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)), results_(std::move(results)) {}

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    for (const auto& part : parts_) {
      if (auto error = part->exception()) return error;
    }
    return nullptr;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& part : parts_) part->wait(timeout);
    c10d::Work::synchronize();
    return true;
  }

  void synchronize() override {
    for (const auto& part : parts_) part->synchronize();
    c10d::Work::synchronize();
  }

  void abort() override {
    for (const auto& part : parts_) part->abort();
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const auto& part : parts_) std::ranges::copy(part->result(), std::back_inserter(all));
    return results_.empty() ? all : results_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(c10::FutureType::create(c10::ListType::ofTensors()));
    std::vector<c10::Device> devices;
    for (const auto& part : parts_) {
      const auto future = part->getFuture();
      if (devices.empty()) devices = future->devices();
      futures.push_back(future);
    }
    auto whole = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
    c10::collectAll(futures)->addCallback(
        [whole, futures, self = c10::intrusive_ptr<Batch>::reclaim_copy(this)](c10::ivalue::Future& /*all*/) {
          if (const auto error = self->exception()) return whole->setError(error);
          // On a device, this orders the current streams, which `whole` records, after each part's results.
          for (const c10::intrusive_ptr<c10::ivalue::Future> future : futures) future->wait();
          whole->markCompleted(c10::IValue(self->result()));
        });
    return whole;
  }

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> parts_;
  std::vector<at::Tensor> results_;
};

}  // namespace

c10::intrusive_ptr<c10d::Work> as_one(std::vector<c10::intrusive_ptr<c10d::Work>> parts, at::TensorList results) {
  if (parts.size() == 1) return std::move(parts[0]);
  return c10::make_intrusive<Batch>(std::move(parts), results.vec());
}

}  // namespace shoal::backend
