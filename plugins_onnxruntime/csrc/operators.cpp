#include "operators.h"

#include <pybind11/stl.h>

#include "graph.h"
#include "values.h"

namespace ortcore::bridge {
namespace {

// Inputs are declared one by one, since onnxruntime lets no variadic input be omitted.
constexpr size_t kMaxInputs = 64;

// Returns each input's element type and shape, or None for one that is omitted.
py::list read_inputs(const OrtShapeInferContext* context) {
  py::list inputs;
  const auto count = get<size_t>(api.ShapeInferContext_GetInputCount, context);
  for (size_t index = 0; index < count; ++index) {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    if (succeeds(api.ShapeInferContext_GetInputTypeShape(context, index, &info)) && info) {
      const auto type = element_type_of(get<ort::DataType>(api.GetTensorElementType, info));
      inputs.append(py::make_tuple(static_cast<int>(type), read_shape(info)));
    } else {
      inputs.append(py::none());
    }
  }
  return inputs;
}

void write_output(const OrtShapeInferContext* context, py::handle output) {
  const auto sizes = output.attr("sizes").cast<std::vector<int64_t>>();
  const auto names = output.attr("names").cast<std::vector<std::string>>();
  std::vector<const char*> pointers;
  for (const std::string& name : names) pointers.push_back(name.c_str());
  const Owned<OrtTensorTypeAndShapeInfo> info(
      get<OrtTensorTypeAndShapeInfo*>(api.CreateTensorTypeAndShapeInfo),
      api.ReleaseTensorTypeAndShapeInfo);
  check(api.SetTensorElementType(info.get(), ort::DataType(output.attr("type").cast<int>())));
  check(api.SetDimensions(info.get(), sizes.data(), sizes.size()));
  check(api.SetSymbolicDimensions(info.get(), pointers.data(), pointers.size()));
  // A rule describes all possible outputs, and onnxruntime does not say how many the node has.
  const auto position = output.attr("position").cast<size_t>();
  succeeds(api.ShapeInferContext_SetOutputTypeShape(context, position, info.get()));
}

// It takes any tensors, and has no kernel: the provider runs its nodes inside fused ones.
class Operator final : public ort::CustomOp {
 public:
  Operator(std::string provider, py::handle exported)
      : provider_(std::move(provider)),
        name_(exported.attr("op_type").cast<std::string>()),
        infer_(hold(exported.attr("infer"))) {
    GetName = [](const CustomOp* self) { return of(self).name_.c_str(); };
    GetExecutionProviderType = [](const CustomOp* self) { return of(self).provider_.c_str(); };
    GetInputTypeCount = [](const CustomOp*) { return kMaxInputs; };
    GetOutputTypeCount = [](const CustomOp*) -> size_t { return 1; };
    GetInputType = GetOutputType = [](const CustomOp*, size_t) { return ort::kAnyType; };
    GetInputCharacteristic = [](const CustomOp*, size_t) { return ort::kOptional; };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return ort::kVariadic; };
    GetInputMemoryType = [](const CustomOp*, size_t) { return ort::kDefaultOperandMemory; };
    GetVariadicOutputHomogeneity = [](const CustomOp*) { return 0; };
    GetVariadicOutputMinArity = [](const CustomOp*) { return 1; };
    InferOutputShapeFn = [](const CustomOp* self, OrtShapeInferContext* context) {
      return call_python([&] { of(self).infer(context); });
    };
  }

 private:
  static const Operator& of(const CustomOp* self) { return *static_cast<const Operator*>(self); }

  void infer(const OrtShapeInferContext* context) const {
    const auto is_open = std::make_shared<bool>(true);
    const Owned<bool> closer(is_open.get(), [](bool* flag) { *flag = false; });
    const py::cpp_function attribute([context, is_open](const std::string& name) -> py::object {
      const OrtOpAttr* found = nullptr;
      if (*is_open) succeeds(api.ShapeInferContext_GetAttribute(context, name.c_str(), &found));
      return found ? read_attribute(found) : py::none();
    });
    for (py::handle output : held(infer_)(read_inputs(context), attribute)) {
      write_output(context, output);
    }
  }

  std::string provider_;
  std::string name_;
  Opaque infer_;
};

}  // namespace

std::vector<OrtCustomOpDomain*> create_domains(const std::string& provider, py::handle operators) {
  std::map<std::string, OrtCustomOpDomain*> by_name;
  std::vector<OrtCustomOpDomain*> domains;
  for (py::handle exported : operators) {
    const auto name = exported.attr("domain").cast<std::string>();
    OrtCustomOpDomain*& domain = by_name[name];
    if (!domain) {
      domain =
          domains.emplace_back(get<OrtCustomOpDomain*>(api.CreateCustomOpDomain, name.c_str()));
    }
    check(api.CustomOpDomain_Add(domain, new Operator(provider, exported)));
  }
  return domains;
}

}  // namespace ortcore::bridge
