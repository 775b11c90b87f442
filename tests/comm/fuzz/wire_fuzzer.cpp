#include <cstddef>
#include <cstdint>

#include "../wire_check.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer dictates the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shoal::comm::test::parse_as_everything({reinterpret_cast<const char*>(data), size});
  return 0;
}
