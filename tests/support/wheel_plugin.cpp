// A plugin's module, which tests/test_wheel.py compiles with another compiler than the wheel's.
#include <ortcore/python.h>

#include <algorithm>

using namespace ortcore;

PYBIND11_MODULE(plugin, module) {
  import_ortcore();
  module.def("negate", [](const Tensor& x, std::shared_ptr<BufferSource> arena) {
    if (x.element_type != ElementType::Float32) throw Error(ErrorKind::InvalidArgument, "Floats.");
    Tensor y{arena->allocate(x.nbytes(), Lifetime::Lasting, kNoStream), x.element_type, x.shape};
    std::transform(x.data<float>(), x.data<float>() + x.size(), y.data<float>(), std::negate());
    return y;
  });
  module.def("fits", [](size_t nbytes, std::shared_ptr<BufferSource> arena) {
    try {
      return arena->allocate(nbytes, Lifetime::Workspace, kNoStream) != nullptr;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
      return false;
    }
  });
}
