#include "python/checkpoint_storage.hpp"

#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/file.hpp"
#include "checkpoint/format/parallel.hpp"

namespace shoal::python {
namespace {

namespace py = pybind11;

/// Calls Python from any thread. The store has put its errors into words already.
template <typename Call>
auto call_store(const Call& call) {
  const py::gil_scoped_acquire locked;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const auto kind = error.matches(PyExc_FileNotFoundError) ? CheckpointError::Kind::Damaged
                      : error.matches(PyExc_OSError)         ? CheckpointError::Kind::System
                                                             : CheckpointError::Kind::Unfit;
    checkpoint::fail(kind, std::string(py::str(error.value())));
  }
}

class PythonReader : public Storage::Reader {
 public:
  PythonReader(py::handle store, std::string path) : store_(store), path_(std::move(path)) {}

  std::int64_t size() const override {
    return call_store([&] { return store_.attr("size")(path_).cast<std::int64_t>(); });
  }

  std::int64_t read(std::int64_t offset, std::span<char> destination) const override {
    return call_store([&] {
      const py::bytes bytes = store_.attr("read")(path_, offset, destination.size());
      const std::string_view view = bytes;
      const py::gil_scoped_release released;
      return static_cast<std::int64_t>(view.copy(destination.data(), destination.size()));
    });
  }

 private:
  py::handle store_;
  std::string path_;
};

/// Clients take only `bytes`. This fills those in place and without the GIL, since training goes on meanwhile.
class PythonWriter : public Storage::Writer {
 public:
  PythonWriter(py::object upload, std::int64_t bytes) : upload_(upload.release()), left_(bytes) {}
  PythonWriter(const PythonWriter&) = delete;
  PythonWriter& operator=(const PythonWriter&) = delete;
  ~PythonWriter() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(portion_.ptr());
    Py_DECREF(upload_.ptr());
    PyGILState_Release(state);
  }

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      if (room_.empty()) begin_portion();
      const std::size_t copied = bytes.copy(room_.data(), room_.size());
      bytes.remove_prefix(copied);
      room_ = room_.subspan(copied);
      if (!room_.empty()) return;
      call_store([&] { upload_.attr("append")(py::reinterpret_steal<py::bytes>(std::exchange(portion_, {}))); });
    }
  }

  void finish() override {
    if (left_ > 0 || !room_.empty()) throw std::logic_error("a file for a store is shorter than was announced");
    call_store([&] { upload_.attr("finish")(); });
  }

 private:
  void begin_portion() {
    if (left_ == 0) throw std::logic_error("a file for a store is longer than was announced");
    const auto size = static_cast<std::size_t>(std::min(left_, checkpoint::kPartBytes));
    call_store([&] {
      portion_ = py::bytes(nullptr, size).release();
      room_ = {PyBytes_AsString(portion_.ptr()), size};
    });
    left_ -= std::ssize(room_);
  }

  py::handle upload_;
  /// The bytes of the portions that have not begun.
  std::int64_t left_;
  py::handle portion_;
  std::span<char> room_;
};

/// A storage lasts as long as the process, so it never gives its reference back.
class PythonStorage : public Storage {
 public:
  explicit PythonStorage(py::object store) : store_(store.release()) {}

  Entry find(const std::string& path) override {
    const auto kind = call_store([&] { return store_.attr("find")(path).cast<std::string>(); });
    return kind.empty() ? Entry::None : kind == "directory" ? Entry::Folder : Entry::File;
  }

  std::vector<std::string> list(const std::string& folder) override {
    return call_store([&] { return py::list(store_.attr("sizes_in")(folder)).cast<std::vector<std::string>>(); });
  }

  std::map<std::string, std::int64_t> sizes(const std::string& folder) override {
    return call_store([&] { return store_.attr("sizes_in")(folder).cast<std::map<std::string, std::int64_t>>(); });
  }

  std::unique_ptr<Reader> open(const std::string& path) override {
    return std::make_unique<PythonReader>(store_, path);
  }

  std::unique_ptr<Writer> create(const std::string& path, std::int64_t bytes) override {
    return call_store([&] { return std::make_unique<PythonWriter>(store_.attr("create")(path, bytes), bytes); });
  }

  void remove(const std::string& path) override {
    call_store([&] { store_.attr("remove")(path); });
  }

  void remove_empty_folder(const std::string& folder) override {
    call_store([&] { store_.attr("remove_empty_folder")(folder); });
  }

 private:
  py::handle store_;
};

}  // namespace

void use_python_stores(const py::object& open) {
  checkpoint::set_storage_opener([open = open.inc_ref()](const std::string& scheme) {
    return call_store([&] { return std::make_shared<PythonStorage>(open(scheme)); });
  });
}

}  // namespace shoal::python
