// What Python sees of the simulator. This is the only file that is compiled, since each would take
// as long again to read torch's headers.
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "device.h"
#include "operators.h"

using namespace sim;

PYBIND11_MODULE(native, m) {
  c10::SetAllocator(kSim, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  py::class_<Options, c10::intrusive_ptr<Options>, c10d::Backend::Options>(m, "Options")
      .def(py::init<>())
      .def("__copy__", [](const Options& options) { return c10::make_intrusive<Options>(options); })
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("max_ctas", &Options::max_ctas);
  py::class_<Backend, c10::intrusive_ptr<Backend>, c10d::Backend>(m, "Backend")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, std::optional<c10::intrusive_ptr<Options>>>())
      .def_readonly("options", &Backend::options);
  py::class_<Communicator>(m, "Communicator")
      .def_readonly("group", &Communicator::group)
      .def_readonly("options", &Communicator::options);

  m.def("visible_cards", visible_cards);
  m.def("default_generator", default_generator);
  m.def("communicators", [] { return communicators; });
  m.def("host_waits", [] { return timeline.host_waits; });
  m.def("pinned_bytes", [] { return pinned_memory.reserved; });
  m.def("races", [] {
    Lock lock(mutex);
    return std::exchange(timeline.races, {});
  });
}
