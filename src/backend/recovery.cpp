#include "backend/recovery.hpp"

#include "backend/backend.hpp"
#include "backend/runtime/convert.hpp"

namespace shoal::backend {

std::shared_ptr<comm::Communicator> communicator_of(const c10d::Backend& backend) {
  const auto* own = dynamic_cast<const Backend*>(&backend);
  return own != nullptr ? own->communicator() : nullptr;
}

void with_torch_errors(const std::function<void()>& call) {
  translating_errors([&] {
    call();
    return true;
  });
}

void check_signals() {
  if (interrupted()) throw_if_interrupted();
}

}  // namespace shoal::backend
