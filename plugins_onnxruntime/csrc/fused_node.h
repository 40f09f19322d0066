// Running a group of nodes that onnxruntime has fused and given to the provider.
#pragma once

#include "memory.h"

namespace ortcore::bridge {

// Needs the GIL. `kernel` is Python's `FusedKernel`.
ort::NodeComputeInfo* create_fused_node(py::handle kernel,
                                        std::shared_ptr<const Memories> memories);
void release_fused_node(ort::NodeComputeInfo* node);

// Defines the class `KernelCall`, through which Python reaches one run's inputs and outputs.
void bind_kernel_call(py::module_& module);

}  // namespace ortcore::bridge
