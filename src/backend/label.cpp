#include "shoal/backend/label.hpp"

#include <utility>

namespace shoal {
namespace {

thread_local const Label* innermost_label = nullptr;

}  // namespace

Label::Label(std::string text) : text_(std::move(text)), outer_(std::exchange(innermost_label, this)) {}

Label::~Label() { innermost_label = outer_; }

std::string_view Label::current() { return innermost_label ? std::string_view(innermost_label->text_) : ""; }

}  // namespace shoal
