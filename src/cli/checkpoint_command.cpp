#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/inspect.hpp"
#include "cli/commands.hpp"
#include "comm/os/procfs.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::cli {

namespace {

struct CheckpointArguments {
  std::string path;
  std::string folder;
  bool all = false;
  ExportOptions export_options;
};

/// The clients of stores are Python's, so for a URL this process becomes Python. A build with the package has a script
/// for that beside this program. In a wheel, the command does not come here with a URL.
void hand_urls_to_python(const std::string& action, const CheckpointArguments& arguments) {
  const auto needs_client = [](const std::string& path) {
    return checkpoint::is_url(path) && path.compare(path.find('/'), 2, "//") == 0;
  };
  if (!needs_client(arguments.path) && !needs_client(arguments.folder)) return;
  std::vector<std::string> words = comm::arguments_of(getpid());
  words.erase(words.begin(), std::ranges::find(words, "checkpoint"));
  words.at(0) = std::filesystem::path(comm::own_program()).replace_filename("shoal-checkpoint");
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  ::execv(pointers[0], pointers.data());
  throw std::runtime_error(
      "a URL needs Shoal's Python package, and this program was installed without it. Use the "
      "`shoal` command that comes with that package, or `python -m shoal.checkpoint " +
      action + " ...`");
}

}  // namespace

void add_checkpoint_command(CLI::App& app) {
  const auto arguments = std::make_shared<CheckpointArguments>();
  CLI::App* command = app.add_subcommand("checkpoint", "Inspect, verify or export a checkpoint, without a job");
  command->require_subcommand(1);
  const auto add_action = [&](const std::string& name, const std::string& description) {
    CLI::App* action = command->add_subcommand(name, description);
    action->add_option("path", arguments->path, "A folder or URL that was saved to, or one checkpoint in it")
        ->required();
    return action;
  };

  CLI::App* inspect = add_action("inspect", "Show what a checkpoint holds");
  inspect->add_flag("--all", arguments->all, "List every stored tensor, not only the model's");
  inspect->callback([arguments] {
    hand_urls_to_python("inspect", *arguments);
    std::cout << checkpoint::inspect(arguments->path, arguments->all);
  });

  add_action("verify", "Check every byte against its checksum")->callback([arguments] {
    hand_urls_to_python("verify", *arguments);
    std::cout << verify_checkpoint(arguments->path).string() << " is whole\n";
  });

  CLI::App* exporting = add_action("export", "Write the whole weights as model.safetensors, for from_pretrained");
  exporting->add_option("folder", arguments->folder, "Where to write")->required();
  exporting->add_flag("--overwrite", arguments->export_options.overwrite, "Replace an earlier export");
  exporting->add_option("--rank", arguments->export_options.rank, "Whose values to take where the ranks' differed");
  exporting->callback([arguments] {
    hand_urls_to_python("export", *arguments);
    export_checkpoint(arguments->path, arguments->folder, arguments->export_options);
    std::cout << "exported to " << arguments->folder << '\n';
  });
}

}  // namespace shoal::cli
