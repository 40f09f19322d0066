#include "fused_node.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>

#include "values.h"

namespace ortcore::bridge {
namespace {

const OrtValue* input_of(const OrtKernelContext* context, size_t index) {
  return get<const OrtValue*>(api.KernelContext_GetInput, context, index);
}

// The first call allocates the output, unless the user has bound it.
OrtValue* output_of(OrtKernelContext* context, size_t index, Dimensions shape) {
  auto* value =
      get<OrtValue*>(api.KernelContext_GetOutput, context, index, shape.data(), shape.size());
  if (!value) throw Error(ErrorKind::Fail, "onnxruntime has no place for an output.");
  return value;
}

// Returns an output that the user has bound over the given input, or else null.
const OrtValue* bound_over(const OrtKernelContext* context, size_t output, size_t input) {
  if (!api.KernelContext_GetPreallocatedOutput) return nullptr;
  const OrtValue* bound = get<OrtValue*>(api.KernelContext_GetPreallocatedOutput, context, output);
  return bound && share_memory(bound, input_of(context, input)) ? bound : nullptr;
}

// Documented in _library.pyi.
struct KernelCall {
  OrtKernelContext* context() const {
    if (!open_context) throw Error(ErrorKind::Fail, "A run's context was used after the run.");
    return open_context;
  }

  OrtKernelContext* open_context;
  const Memories* memories;
};

class FusedNode final : public ort::NodeComputeInfo {
 public:
  FusedNode(py::handle kernel, std::shared_ptr<const Memories> memories)
      : memories_(std::move(memories)),
        run_(kernel.attr("run")),
        run_arrays_(kernel.attr("run_arrays")),
        aliases_(kernel.attr("aliases").cast<std::map<size_t, size_t>>()) {
    for (py::handle entry : kernel.attr("array_inputs")) {
      const auto [position, name, dtype] = entry.cast<std::tuple<size_t, py::str, py::dtype>>();
      inputs_.push_back({position, name, dtype});
    }
    CreateState = [](ort::NodeComputeInfo*, OrtNodeComputeContext*, void** state) -> ort::Status {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](ort::NodeComputeInfo*, void*) {};
    Compute = [](ort::NodeComputeInfo* base, void*, OrtKernelContext* context) {
      const auto& self = *static_cast<const FusedNode*>(base);
      return call_python([&] {
        if (self.run_arrays_.is_none() || !self.run_on_arrays(context)) self.run(context);
      });
    };
  }

 private:
  struct Input {
    size_t position;
    py::str name;
    py::dtype dtype;
  };

  // The fast path, for numbers on the host. Returns false, having done nothing, if it does not fit.
  bool run_on_arrays(OrtKernelContext* context) const {
    for (const auto& [output, input] : aliases_) {
      if (bound_over(context, output, input)) return false;
    }
    py::dict feed;
    for (const Input& input : inputs_) {
      const OrtValue* value = input_of(context, input.position);
      if (!host_can_address(api.Value_GetMemoryDevice(value))) return false;
      const py::array::ShapeContainer shape(describe(value).shape);
      // An array that has a base shares the memory. Any object will do, and the name is at hand.
      feed[input.name] =
          py::array(input.dtype, shape, get<const void*>(api.GetTensorData, value), input.name);
    }
    const py::object results = run_arrays_(feed);
    if (results.is_none()) return false;
    size_t position = 0;
    for (py::handle result : results) {
      const auto array = py::reinterpret_borrow<py::array>(result);
      const Dimensions shape(array.shape(), array.ndim());
      void* target = get<void*>(api.GetTensorMutableData, output_of(context, position++, shape));
      if (array.size()) std::memcpy(target, array.data(), array.nbytes());
    }
    return true;
  }

  void run(OrtKernelContext* context) const {
    const auto call = std::make_shared<KernelCall>(KernelCall{context, memories_.get()});
    const Owned<KernelCall> closer(call.get(), [](KernelCall* ended) { *ended = {}; });
    run_(call);
  }

  std::shared_ptr<const Memories> memories_;
  py::object run_;
  py::object run_arrays_;
  std::map<size_t, size_t> aliases_;
  std::vector<Input> inputs_;
};

}  // namespace

ort::NodeComputeInfo* create_fused_node(py::handle kernel,
                                        std::shared_ptr<const Memories> memories) {
  return new FusedNode(kernel, std::move(memories));
}

void release_fused_node(ort::NodeComputeInfo* node) {
  if (!interpreter_is_running()) return;
  const WithGil gil;
  delete static_cast<FusedNode*>(node);
}

void bind_kernel_call(py::module_& module) {
  using Shape = std::vector<int64_t>;
  py::class_<KernelCall, std::shared_ptr<KernelCall>>(module, "KernelCall", py::is_final())
      .def("input",
           [](const KernelCall& self, size_t position) {
             const OrtValue* value = input_of(self.context(), position);
             return view_tensor(value, *self.memories);
           })
      .def("output",
           [](const KernelCall& self, size_t position, const Shape& shape) {
             const OrtValue* value = output_of(self.context(), position, shape);
             return view_tensor(value, *self.memories);
           })
      .def("bound_over",
           [](const KernelCall& self, size_t output, size_t input) -> py::object {
             const OrtValue* value = bound_over(self.context(), output, input);
             return value ? view_tensor(value, *self.memories) : py::none();
           })
      .def("write_strings", [](const KernelCall& self, size_t position, const Shape& shape,
                               const std::vector<std::string>& strings) {
        write_strings(output_of(self.context(), position, shape), strings);
      });
}

}  // namespace ortcore::bridge
