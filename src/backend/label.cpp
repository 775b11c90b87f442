#include "shoal/backend/label.hpp"

#include <utility>

namespace shoal {
namespace {

thread_local std::string label_in_force;

}  // namespace

Label::Label(std::string text) : outer_(std::exchange(label_in_force, std::move(text))) {}

Label::~Label() { label_in_force = std::move(outer_); }

std::string_view Label::current() { return label_in_force; }

}  // namespace shoal
