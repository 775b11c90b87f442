#include <exception>
#include <iostream>
#include <memory>

#include "cli/bench.hpp"
#include "cli/commands.hpp"
#include "cli/doctor.hpp"
#include "cli/run.hpp"
#include "cli/timing.hpp"

namespace shoal::cli {
namespace {

constexpr double kLongestWaitSeconds = 1e6;

void add_run_command(CLI::App& app) {
  const auto options = std::make_shared<RunOptions>();
  CLI::App* command = app.add_subcommand("run", "Start N ranks of a program on this machine");
  command->footer("The program and its arguments follow the options: shoal run -n 2 python train.py --epochs 3");
  command->add_option("-n,--ranks", options->ranks, "How many ranks")->required()->check(CLI::Range(1, 4096));
  command->add_option("--spares", options->spares, "How many more processes wait in shoal.survive for a rank to die")
      ->check(CLI::Range(0, 4096));
  command->add_option("--replace", options->replace, "What Shoal stands in for in Python, separated by commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember({"gloo", "fsdp"}));
  command->add_flag("--no-bind", options->no_bind, "Let every rank run on every core");
  command->add_option("--grace", options->grace_seconds, "Seconds between asking ranks to end and killing them")
      ->check(CLI::Range(0.0, kLongestWaitSeconds))
      ->capture_default_str();
  command->prefix_command();
  // CLI11 hands what follows "--" back to the parent.
  command->preparse_callback([&app](std::size_t) { app.prefix_command(); });
  command->callback([options, &app] {
    options->command = app.remaining(/*recurse=*/true);
    if (options->command.empty()) throw CLI::RequiredError("A program to run");
    if (options->command[0].starts_with('-')) throw CLI::ExtrasError({options->command[0]});
    if (const int code = run(*options); code != 0) throw CLI::RuntimeError(code);
  });
}

void add_bench_command(CLI::App& app) {
  const auto options = std::make_shared<BenchOptions>();
  CLI::App* command = app.add_subcommand("bench", "Time collectives and check their results, under any launcher");
  command->add_option("--ops", options->ops, "Calls, separated by commas")
      ->delimiter(',')
      ->check(CLI::IsMember(kOps))
      ->capture_default_str();
  command->add_option("--sizes", options->sizes, "Bytes of the full buffer, such as 8,4K,64M")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check(CLI::Range(std::size_t{1}, std::size_t{1} << 40).description(""));
  command->add_option("--dtype", options->dtype, "Type of the elements")
      ->check(CLI::IsMember({"float32", "bfloat16", "float16"}))
      ->capture_default_str();
  command->add_option("--memory", options->memory, "Buffers from malloc, or from the group's allocator")
      ->check(CLI::IsMember({"ordinary", "group"}))
      ->capture_default_str();
  command->add_option("--rounds", options->rounds, "Rounds to take the median of")
      ->check(CLI::Range(1, 10000))
      ->capture_default_str();
  command->add_flag("--json", options->json, R"(Print only a list of {"op", "bytes", "us"})");
  command->callback([options] { bench(*options); });
}

void add_doctor_command(CLI::App& app) {
  const auto options = std::make_shared<DoctorOptions>();
  CLI::App* command = app.add_subcommand("doctor", "Show how a job is laid out and what is wrong, under any launcher");
  command->add_option("--timeout", options->timeout_seconds, "Seconds to wait for other ranks")
      ->check(CLI::Range(0.001, kLongestWaitSeconds))
      ->capture_default_str();
  command->callback([options] { doctor(*options); });
}

}  // namespace
}  // namespace shoal::cli

int main(int argc, char** argv) try {
  CLI::App app("Shoal trains PyTorch models across many processes.", "shoal");
  app.set_version_flag("--version", "shoal " SHOAL_VERSION);
  app.require_subcommand(1);
  shoal::cli::add_run_command(app);
  shoal::cli::add_bench_command(app);
  shoal::cli::add_doctor_command(app);
  shoal::cli::add_checkpoint_command(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (argc == 1) std::cerr << app.help();
    return app.exit(error);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "shoal: " << error.what() << '\n';
  return 1;
}
