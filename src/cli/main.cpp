#include <exception>
#include <iostream>

#include "cli/commands.hpp"

int main(int argc, char** argv) try {
  CLI::App app("Shoal trains PyTorch models across many processes.", "shoal");
  app.set_version_flag("--version", "shoal " SHOAL_VERSION);
  app.require_subcommand(1);
#if __has_include("cli/checkpoint_command.cpp")
  shoal::cli::add_checkpoint_command(app);
#endif
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "shoal: " << error.what() << '\n';
  return 1;
}
