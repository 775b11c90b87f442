// The keeper of a host's ranks under other launchers than `shoal run`. The first rank starts it, with the listening
// socket as its standard input. Given a process id, it ends with that process, and otherwise with the last rank.
#include <unistd.h>

#include <chrono>
#include <exception>
#include <iostream>
#include <string>

#include "survive/keeper/keeper.hpp"

int main(int argc, char** argv) try {
  using namespace shoal::survival;
  const pid_t launcher = argc > 1 ? std::stoi(argv[1]) : 0;
  const std::string name = unique_name_of(launcher);
  // Launchers kill a rank with its process group, and the rank must not have to reap it.
  if (const pid_t child = fork(); child != 0) return child < 0 ? 1 : 0;
  setsid();
  Keeper keeper(Descriptor::from([] { return STDIN_FILENO; }));
  do {
    keeper.serve(std::chrono::milliseconds(100));
  } while (name.empty() ? keeper.has_clients() : unique_name_of(launcher) == name);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "shoal-keeper: " << error.what() << '\n';
  return 1;
}
