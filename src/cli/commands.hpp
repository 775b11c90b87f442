#pragma once

#include <CLI/CLI.hpp>

/// Each function adds a subcommand whose callback does the work. A callback fails by throwing: main prints the
/// message of a std::exception and exits with 1, and exits silently with the code of a CLI::RuntimeError.
namespace shoal::cli {

void add_checkpoint_command(CLI::App& app);

}  // namespace shoal::cli
