#include "comm/net/messages.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "comm/codec.hpp"

namespace shoal::comm {
namespace {

bool ranks_are_in_range(const Message& message, int size) {
  const auto in_range = [size](int rank) { return rank >= 0 && rank < size; };
  if (message.destination != Message::kNeighbour) {
    if (!in_range(message.origin)) return false;
    if (message.destination != Message::kEveryone && !in_range(message.destination)) return false;
  }
  if (const auto* departure = std::get_if<Departure>(&message.body))
    return std::ranges::all_of(departure->ranks, in_range);
  if (const auto* answer = std::get_if<Answer>(&message.body)) return answer->status.blocked_on < size;
  if (const auto* table = std::get_if<Table>(&message.body)) return std::ssize(table->cards) == size;
  return true;
}

}  // namespace

std::string encode(const Message& message) { return codec::frame(message); }

std::optional<Invitation> decode_invitation(std::string_view bytes) {
  std::optional<Invitation> invitation = codec::decode<Invitation>(bytes);
  return invitation && invitation->magic == Hello::kMagic ? invitation : std::nullopt;
}

bool take_messages(std::string& bytes, int group_size, std::vector<Message>& messages) try {
  std::string_view rest = bytes;
  while (std::optional<Message> message = codec::take_frame<Message>(rest, kMaxMessageBytes)) {
    if (!ranks_are_in_range(*message, group_size)) return false;
    messages.push_back(*std::move(message));
  }
  bytes.erase(0, bytes.size() - rest.size());
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

}  // namespace shoal::comm
