#include <iostream>
#include <memory>
#include <string>

#include "checkpoint/format/inspect.hpp"
#include "cli/commands.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::cli {

void add_checkpoint_command(CLI::App& app) {
  struct Arguments {
    std::string path;
    std::string folder;
    bool all = false;
    ExportOptions export_options;
  };
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand("checkpoint", "Inspect, verify or export a checkpoint, without a job");
  command->require_subcommand(1);
  const auto add_action = [&](const std::string& name, const std::string& description) {
    CLI::App* action = command->add_subcommand(name, description);
    action->add_option("path", arguments->path, "A folder that was saved to, or one checkpoint in it")->required();
    return action;
  };

  CLI::App* inspect = add_action("inspect", "Show what a checkpoint holds");
  inspect->add_flag("--all", arguments->all, "List every stored tensor, not only the model's");
  inspect->callback([arguments] { checkpoint::inspect(arguments->path, arguments->all, std::cout); });

  add_action("verify", "Check every byte against its checksum")->callback([arguments] {
    std::cout << verify_checkpoint(arguments->path).string() << " is whole\n";
  });

  CLI::App* exporting = add_action("export", "Write the whole weights as model.safetensors, for from_pretrained");
  exporting->add_option("folder", arguments->folder, "Where to write")->required();
  exporting->add_flag("--overwrite", arguments->export_options.overwrite, "Replace an earlier export");
  exporting->callback([arguments] {
    export_checkpoint(arguments->path, arguments->folder, arguments->export_options);
    std::cout << "exported to " << arguments->folder << '\n';
  });
}

}  // namespace shoal::cli
