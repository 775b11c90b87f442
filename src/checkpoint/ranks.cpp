#include "checkpoint/ranks.hpp"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <exception>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

/// Texts of unequal length travel with their length in front and zeros behind.
at::Tensor pack_text(std::string_view text, std::int64_t capacity, at::Device device) {
  const std::size_t length = text.size();
  const at::Tensor packed = at::zeros({static_cast<std::int64_t>(sizeof length) + capacity}, at::kByte);
  auto* const bytes = static_cast<char*>(packed.data_ptr());
  std::memcpy(bytes, &length, sizeof length);
  text.copy(bytes + sizeof length, length);
  return packed.to(device);
}

std::string unpack_text(const at::Tensor& packed) {
  const at::Tensor on_host = packed.cpu();
  const auto* const bytes = static_cast<const char*>(on_host.const_data_ptr());
  std::size_t length = 0;
  std::memcpy(&length, bytes, sizeof length);
  return {bytes + sizeof length, length};
}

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

std::vector<std::string> Ranks::gather(const std::string& text) const {
  if (size() == 1) return {text};
  std::vector inputs{pack_text(text, largest(std::ssize(text)), device_)};
  std::vector<std::vector<at::Tensor>> outputs(leads() ? 1 : 0);
  for (int i = 0; leads() && i < size(); ++i) outputs[0].push_back(at::empty_like(inputs[0]));
  complete(backend_->gather(outputs, inputs));
  std::vector<std::string> texts;
  for (int i = 0; leads() && i < size(); ++i) texts.push_back(unpack_text(outputs[0][i]));
  return texts;
}

std::vector<std::string> Ranks::all_gather(const std::string& text) const {
  if (size() == 1) return {text};
  std::vector inputs{pack_text(text, largest(std::ssize(text)), device_)};
  std::vector<std::vector<at::Tensor>> outputs(1);
  for (int i = 0; i < size(); ++i) outputs[0].push_back(at::empty_like(inputs[0]));
  complete(backend_->allgather(outputs, inputs));
  std::vector<std::string> texts;
  for (const at::Tensor& packed : outputs[0]) texts.push_back(unpack_text(packed));
  return texts;
}

std::string Ranks::broadcast(const std::string& text, int root) const {
  if (size() == 1) return text;
  const auto sent = rank() == root ? std::string_view(text) : std::string_view();
  std::vector tensors{pack_text(sent, largest(std::ssize(sent)), device_)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  complete(backend_->broadcast(tensors, options));
  return unpack_text(tensors[0]);
}

std::set<std::string> Ranks::unite(const std::set<std::string>& names) const {
  std::string own;
  for (const std::string& name : names) own += name + '\n';
  std::string all;
  for (const std::string& text : gather(own)) all += text;
  std::set<std::string> united;
  std::istringstream lines(broadcast(all));
  for (std::string name; std::getline(lines, name);) united.insert(name);
  return united;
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
