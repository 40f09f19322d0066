// The provider in one of onnxruntime's sessions, which that calls an execution provider or EP.
#pragma once

#include "memory.h"

namespace ortcore::bridge {

// Needs the GIL. `session` is Python's `Session`.
ort::Ep* create_ep(std::string name, py::object session, std::shared_ptr<const Memories> memories,
                   const OrtLogger* logger);
void release_ep(ort::Ep* ep);

}  // namespace ortcore::bridge
