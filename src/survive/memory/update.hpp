#pragma once

#include <cstdint>

#include "survive/memory/record.hpp"

namespace shoal::survival {

/// What suits this process's threads and a core's cache.
std::int64_t choose_chunk_bytes();
inline constexpr std::int64_t kChangedOperands = Update::Gradient;

/// Carries the record's update on from where it stands, and settles the record.
///
/// It goes chunk by chunk, and first copies each chunk's old values into the record. So a process may die at any
/// instruction, and another call gives the same bits.
void finish_update(const Record& record, const Files& files);

/// Whether the bytes in place are what the record expects: its gradients until it is settled, and then its tensors.
bool is_intact(const Record& record, const Files& files);

}  // namespace shoal::survival
