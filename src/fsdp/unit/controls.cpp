#include "shoal/fsdp/controls.hpp"

#include <stdexcept>

namespace shoal {

void UnitControls::set_allocate_memory_from_process_group_for_comm(bool enable) {
  const auto refuse_after = [](const std::shared_ptr<CustomCollective>& custom, const char* collective) {
    if (!custom) return;
    throw std::invalid_argument(c10::str("set_allocate_memory_from_process_group_for_comm cannot follow the custom ",
                                         collective, " '", custom->name(),
                                         "', which allocates its own buffers. Call it first, or not at all."));
  };
  refuse_after(all_gather_, "all-gather");
  refuse_after(reduce_scatter_, "reduce-scatter");
  refuse_after(all_reduce_, "all-reduce");
  allocates_from_group_ = enable;
}

}  // namespace shoal
