#include "graph.h"

#include <pybind11/stl.h>

#include "values.h"

namespace ortcore::bridge {
namespace {

using Values = std::vector<const OrtValueInfo*>;

template <typename Function, typename Owner>
py::str text(Function function, const Owner* owner) {
  const char* bytes = owner ? get<const char*>(function, owner) : nullptr;
  return decode(bytes ? bytes : "");
}

py::list names_of(const Values& values) {
  py::list names;
  for (const OrtValueInfo* value : values) names.append(text(api.GetValueInfoName, value));
  return names;
}

Values inputs_of(const OrtNode* node) {
  return get_list(api.Node_GetNumInputs, api.Node_GetInputs, node);
}

Values outputs_of(const OrtNode* node) {
  return get_list(api.Node_GetNumOutputs, api.Node_GetOutputs, node);
}

template <typename Item>
std::vector<Item> read_items(const OrtOpAttr* attribute, ort::AttributeType type) {
  size_t nbytes = 0;
  succeeds(api.ReadOpAttr(attribute, type, nullptr, 0, &nbytes));  // It fails, but gives the size.
  std::vector<Item> items(nbytes / sizeof(Item));
  if (nbytes) check(api.ReadOpAttr(attribute, type, items.data(), nbytes, &nbytes));
  return items;
}

// Returns null unless the value is known to be a dense tensor.
const OrtTensorTypeAndShapeInfo* tensor_info(const OrtValueInfo* value) {
  const OrtTypeInfo* type = nullptr;
  if (!succeeds(api.GetValueInfoTypeInfo(value, &type)) || !type ||
      get<ort::ValueKind>(api.GetOnnxTypeFromTypeInfo, type) != ort::kTensorValue) {
    return nullptr;
  }
  return get<const OrtTensorTypeAndShapeInfo*>(api.CastTypeInfoToTensorInfo, type);
}

}  // namespace

py::object read_attribute(const OrtOpAttr* attribute) {
  ort::AttributeType type;
  if (!succeeds(api.OpAttr_GetType(attribute, &type))) return py::none();
  switch (type) {
    case ort::kInt:
      return py::make_tuple("INT", read_items<int64_t>(attribute, type).at(0));
    case ort::kInts:
      return py::make_tuple("INTS", py::tuple(py::cast(read_items<int64_t>(attribute, type))));
    case ort::kFloat:
      return py::make_tuple("FLOAT", read_items<float>(attribute, type).at(0));
    case ort::kFloats:
      return py::make_tuple("FLOATS", py::tuple(py::cast(read_items<float>(attribute, type))));
    case ort::kString: {
      const auto bytes = read_items<char>(attribute, type);
      return py::make_tuple("STRING", decode({bytes.data(), bytes.size()}));
    }
    case ort::kStrings: {
      const auto bytes = read_items<char>(attribute, type);  // Each string ends in a zero.
      py::list strings = decode({bytes.data(), bytes.size()}).attr("split")(py::str("\0", 1));
      strings.attr("pop")();
      return py::make_tuple("STRINGS", py::tuple(strings));
    }
    case ort::kTensor: {
      OrtValue* value;
      if (!succeeds(api.OpAttr_GetTensorAttributeAsOrtValue(attribute, &value))) break;
      const Owned<OrtValue> owned(value, api.ReleaseValue);
      return py::make_tuple("TENSOR", copy_tensor(value));
    }
  }
  return py::none();
}

py::object read_shape(const OrtTensorTypeAndShapeInfo* info) {
  if (!api.TensorTypeAndShape_HasShape(info)) return py::none();
  const auto sizes = get_list(api.GetDimensionsCount, api.GetDimensions, info);
  const auto names = get_list(api.GetDimensionsCount, api.GetSymbolicDimensions, info);
  py::tuple shape(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] >= 0) {
      shape[axis] = sizes[axis];
    } else {
      shape[axis] = names[axis] && *names[axis] ? py::object(decode(names[axis])) : py::none();
    }
  }
  return shape;
}

GraphReader::GraphReader(const OrtGraph* graph)
    : graph_(graph),
      nodes_(get_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph)),
      records_(py::module_::import("ortcore_onnxruntime._outbound.host_graph")) {}

py::object GraphReader::read() {
  const auto count = get<size_t>(api.Graph_GetNumOperatorSets, graph_);
  std::vector<const char*> domains(count);
  std::vector<int64_t> versions(count);
  check(api.Graph_GetOperatorSets(graph_, domains.data(), versions.data(), count));
  py::dict opsets;
  for (size_t index = 0; index < count; ++index) opsets[decode(domains[index])] = versions[index];

  py::list nodes;
  for (const OrtNode* node : nodes_) nodes.append(read_node(node));
  const auto outputs = read_values(get_list(api.Graph_GetNumOutputs, api.Graph_GetOutputs, graph_));
  py::list owners;
  for (const OrtGraph* graph = graph_; graph;) {
    const auto* owner = get<const OrtNode*>(api.Graph_GetParentNode, graph);
    if (!owner) break;
    owners.append(text(api.Node_GetOperatorType, owner));
    graph = get<const OrtGraph*>(api.Node_GetGraph, owner);
  }
  return records_.attr("HostGraph")(nodes, values_, outputs, opsets, owners);
}

py::object GraphReader::read_node(const OrtNode* node) {
  py::dict attributes;
  for (const auto* attribute : get_list(api.Node_GetNumAttributes, api.Node_GetAttributes, node)) {
    attributes[text(api.OpAttr_GetName, attribute)] = read_attribute(attribute);
  }
  const Values captures = get_list(api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs, node);
  return records_.attr("HostNode")(
      text(api.Node_GetName, node), text(api.Node_GetDomain, node),
      text(api.Node_GetOperatorType, node), read_values(inputs_of(node)), read_values(captures),
      read_values(outputs_of(node)), attributes, text(api.Node_GetEpName, node));
}

py::list GraphReader::read_values(const Values& values) {
  py::list names = names_of(values);
  for (size_t index = 0; index < values.size(); ++index) {
    const py::object name = names[index];
    if (values[index] && !values_.contains(name)) values_[name] = read_value(values[index]);
  }
  return names;
}

py::object GraphReader::read_value(const OrtValueInfo* value) {
  const py::object record = records_.attr("HostValue");
  const OrtTensorTypeAndShapeInfo* info = tensor_info(value);
  if (!info) return record();
  const auto element_type = element_type_of(get<ort::DataType>(api.GetTensorElementType, info));
  py::object read = py::none();
  if (get<bool>(api.ValueInfo_IsConstantInitializer, value)) {
    read = py::cpp_function([value, is_valid = is_valid_] {
      if (!*is_valid) {
        throw Error(ErrorKind::Fail,
                    "A constant was read after the session had been created. Read it while "
                    "compiling, or call its retain().");
      }
      return copy_tensor(get<const OrtValue*>(api.ValueInfo_GetInitializerValue, value));
    });
  }
  return record(static_cast<int>(element_type), read_shape(info),
                get<bool>(api.ValueInfo_IsRequiredGraphInput, value), read);
}

py::list input_names(const OrtNode* node) { return names_of(inputs_of(node)); }

py::list output_names(const OrtNode* node) { return names_of(outputs_of(node)); }

}  // namespace ortcore::bridge
