// Reading one of onnxruntime's graphs into the records of Python's `host_graph` module.
#pragma once

#include "api.h"

namespace ortcore::bridge {

// Needs the GIL. A graph is valid only during the call that it is passed to, so initializers are
// read on demand for as long as this object lives, and refuse to be read afterwards.
class GraphReader {
 public:
  explicit GraphReader(const OrtGraph* graph);
  GraphReader(const GraphReader&) = delete;
  ~GraphReader() { *is_valid_ = false; }

  // Returns a `HostGraph`, whose nodes are in the order of `node`.
  py::object read();
  const OrtNode* node(size_t index) const { return nodes_.at(index); }

 private:
  py::object read_node(const OrtNode* node);
  py::list read_values(const std::vector<const OrtValueInfo*>& values);
  py::object read_value(const OrtValueInfo* value);

  const OrtGraph* graph_;
  std::vector<const OrtNode*> nodes_;
  py::module_ records_;
  py::dict values_;
  std::shared_ptr<bool> is_valid_ = std::make_shared<bool>(true);
};

// The rest need the GIL.

// Returns the name of ONNX's attribute type and the value, or None if it is of any other type.
py::object read_attribute(const OrtOpAttr* attribute);

// Returns a tuple of numbers, names and None, or None if the rank is unknown.
py::object read_shape(const OrtTensorTypeAndShapeInfo* info);

// An omitted value has the name "".
py::list input_names(const OrtNode* node);
py::list output_names(const OrtNode* node);

}  // namespace ortcore::bridge
