#pragma once

#include <initializer_list>
#include <string>

namespace shoal::comm {

/// A shared library that is loaded at run time, and stays.
class SharedLibrary {
 public:
  /// Takes the first of `names` that loads. Throws std::runtime_error with the loader's reason if none does.
  explicit SharedLibrary(std::initializer_list<const char*> names);

  /// Converts to a pointer to any function. Throws std::runtime_error if the library lacks it.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };
  Symbol operator[](const char* name) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
};

/// Brackets calls of such libraries. They tear themselves down as the process exits, when the threads of a group that
/// was not destroyed are still running.
class LibraryCall {
 public:
  LibraryCall();
  ~LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;

  /// False once the libraries must be left alone.
  explicit operator bool() const { return allowed_; }

  /// Gives the calls under way a moment to end.
  static void forbid_all();

 private:
  bool allowed_;
};

}  // namespace shoal::comm
