#include "checkpoint/ranks.hpp"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <exception>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/tensors.hpp"

namespace shoal::checkpoint {
namespace {

void complete(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

}  // namespace

std::int64_t Ranks::largest(std::int64_t value) const {
  if (size() == 1) return value;
  std::vector tensors{at::full({1}, value, at::TensorOptions(at::kLong).device(device_))};
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MAX;
  complete(backend_->allreduce(tensors, options));
  return tensors[0].item<std::int64_t>();
}

void Ranks::exchange_bytes(Collective collective, std::string bytes, int root,
                           const std::function<void(std::string_view)>& receive) const {
  bytes.resize(largest(std::ssize(bytes)));
  std::vector own{
      at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).to(device_, at::kByte, false, /*copy=*/true)};
  std::vector<std::vector<at::Tensor>> received;
  if (collective == Collective::Broadcast) {
    complete(backend_->broadcast(own, {.rootRank = root}));
    return receive(bytes_of(own[0].cpu()));
  }
  if (collective == Collective::AllGather || leads()) {
    std::generate_n(std::back_inserter(received.emplace_back()), size(), [&] { return at::empty_like(own[0]); });
  }
  complete(collective == Collective::Gather ? backend_->gather(received, own) : backend_->allgather(received, own));
  for (int i = 0; !received.empty() && i < size(); ++i) receive(bytes_of(received[0][i].cpu()));
}

std::set<std::string> Ranks::unite(const std::set<std::string>& names) const {
  std::set<std::string> united;
  for (std::set<std::string>& some : gather(names)) united.merge(some);
  return broadcast(united);
}

void Ranks::together(const std::function<void()>& step, const std::function<void()>& undo) const {
  std::string report;
  std::exception_ptr foreign;
  try {
    step();
  } catch (const CheckpointError& error) {
    report = static_cast<char>(error.kind()) + std::string(error.what());
  } catch (const std::exception& error) {
    const auto* const from_torch = dynamic_cast<const c10::Error*>(&error);
    report = static_cast<char>(Kind::System) +
             std::string(from_torch != nullptr ? from_torch->what_without_backtrace() : error.what());
    foreign = std::current_exception();
  }
  const int culprit = size() - static_cast<int>(largest(report.empty() ? 0 : size() - rank()));
  if (culprit == size()) return;
  if (undo) undo();
  report = broadcast(report, culprit);
  if (foreign) std::rethrow_exception(foreign);
  fail(static_cast<Kind>(report[0]), size() > 1 ? concat("rank ", culprit, ": ") : "", report.substr(1));
}

}  // namespace shoal::checkpoint
