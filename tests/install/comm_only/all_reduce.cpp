// usage: all_reduce FOLDER RANK SIZE
#include <chrono>
#include <iostream>
#include <shoal/comm/communicator.hpp>
#include <string>

int main(int argc, char** argv) {
  namespace comm = shoal::comm;
  if (argc != 4) return 2;
  comm::DirectoryStore store(argv[1]);
  comm::Communicator group(store, std::stoi(argv[2]), std::stoi(argv[3]),
                           {.group = {.timeout = std::chrono::minutes(1)}});
  int sum = group.rank() + 1;
  group.run(comm::AllReduce{&sum, &sum, 1, comm::DataType::Int32});
  std::cout << "comm: the sum is " << sum << '\n';
  return sum == group.size() * (group.size() + 1) / 2 ? 0 : 1;
}
