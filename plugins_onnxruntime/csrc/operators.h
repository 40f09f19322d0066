// Declares to onnxruntime the operators that only the provider's type rules define.
#pragma once

#include "api.h"

namespace ortcore::bridge {

// Needs the GIL. `operators` are Python's `ExportedOperator`s. The domains are never freed, since
// any `SessionOptions` that has named the provider points to them.
std::vector<OrtCustomOpDomain*> create_domains(const std::string& provider, py::handle operators);

}  // namespace ortcore::bridge
