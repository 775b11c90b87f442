#pragma once

#include <string>

/// This program defines the C library's functions that change files, so that a test can step in before each.
namespace shoal::test {

enum class Fault { None, Kill, DiskFull };

/// Counts this process's file operations from now on, and meets the one with this number with the fault.
void arm_file_fault(Fault fault, int number);
void disarm_file_fault();
/// The names of the operations since the latest arming, with spaces between. The parent of the process can ask too.
std::string file_operations();
bool file_fault_struck();
/// Makes the next read or write of 256 KiB or more take over a second.
void stall_next_transfer();

}  // namespace shoal::test
