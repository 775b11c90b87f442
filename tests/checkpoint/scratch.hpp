#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>

#include "shoal/checkpoint/error.hpp"

namespace shoal::test {

/// A folder that lasts as long as the test. Forked ranks never run its destructor.
class Scratch {
 public:
  Scratch() {
    std::string name = std::filesystem::temp_directory_path() / "shoal-test-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path_ = name;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path_); }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

inline testing::AssertionResult refuses(const std::function<void()>& action, CheckpointError::Kind kind,
                                        const std::string& words) {
  try {
    action();
  } catch (const CheckpointError& error) {
    if (error.kind() == kind && std::string(error.what()).find(words) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "kind " << static_cast<int>(error.kind()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace shoal::test
