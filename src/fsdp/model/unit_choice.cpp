#include "fsdp/model/unit_choice.hpp"

#include <set>

namespace shoal::fsdp {

void choose_units(const std::vector<ModuleDescription>& modules, std::vector<std::int64_t> sizes,
                  const ModuleQuestion& enters, const ModuleQuestion& takes) {
  const std::function<std::size_t(std::size_t)> visit = [&](std::size_t module) {
    std::set<std::size_t> held;
    std::size_t end = module;
    do {
      held.insert(modules[end].parameters.begin(), modules[end].parameters.end());
    } while (++end < modules.size() && modules[end].parent >= module);
    const auto untaken = [&] {
      std::int64_t numel = 0;
      for (const std::size_t parameter : held) numel += sizes.at(parameter);
      return numel;
    };
    if (!enters(module, untaken())) return end;
    for (std::size_t child = module + 1; child < end;) child = visit(child);
    if (module == 0 || !takes(module, untaken())) return end;
    for (const std::size_t parameter : held) sizes[parameter] = 0;
    return end;
  };
  visit(0);
}

}  // namespace shoal::fsdp
