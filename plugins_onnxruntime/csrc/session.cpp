#include "session.h"

#include <pybind11/stl.h>

#include "fused_node.h"
#include "graph.h"

namespace ortcore::bridge {
namespace {

class Ep final : public ort::Ep {
 public:
  Ep(std::string name, py::object session, std::shared_ptr<const Memories> memories,
     const OrtLogger* logger)
      : name_(std::move(name)),
        concurrent_(session.attr("concurrent").cast<bool>()),
        session_(hold(std::move(session))),
        memories_(std::move(memories)),
        logger_(logger) {
    GetName = [](const ort::Ep* self) { return static_cast<const Ep*>(self)->name_.c_str(); };
    GetCapability = [](ort::Ep* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
      return call_python([&] { static_cast<Ep*>(self)->claim(graph, support); });
    };
    Compile = [](ort::Ep* self, const OrtGraph**, const OrtNode** fused_nodes, size_t count,
                 ort::NodeComputeInfo** results, OrtNode**) {
      return call_python([&] {
        for (size_t index = 0; index < count; ++index) {
          results[index] = static_cast<Ep*>(self)->compile(fused_nodes[index]);
        }
      });
    };
    ReleaseNodeComputeInfos = [](ort::Ep*, ort::NodeComputeInfo** nodes, size_t count) {
      for (size_t index = 0; index < count; ++index) release_fused_node(nodes[index]);
    };
    IsConcurrentRunSupported = [](ort::Ep* self, bool* answer) -> ort::Status {
      *answer = static_cast<Ep*>(self)->concurrent_;
      return nullptr;
    };
  }

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) const {
    GraphReader reader(graph);
    const py::object offer = held(session_).attr("claim")(reader.read());
    for (py::handle refusal : offer.attr("refusals")) {
      const auto message = refusal.cast<std::string>();
      check(api.Logger_LogMessage(logger_, ort::kInfo, message.c_str(), "ortcore", 0, "claim"));
    }
    // Weights are in the provider's read-only memory by now, so onnxruntime may free its own.
    const ort::NodeFusionOptions options{.drop_constant_initializers = true};
    for (py::handle group : offer.attr("groups")) {
      std::vector<const OrtNode*> nodes;
      for (py::handle index : group) nodes.push_back(reader.node(index.cast<size_t>()));
      check(api.EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &options));
    }
  }

  ort::NodeComputeInfo* compile(const OrtNode* fused) const {
    const auto kernel = held(session_).attr("kernel")(input_names(fused), output_names(fused));
    return create_fused_node(kernel, memories_);
  }

  std::string name_;
  bool concurrent_;
  Opaque session_;
  std::shared_ptr<const Memories> memories_;
  const OrtLogger* logger_;
};

}  // namespace

ort::Ep* create_ep(std::string name, py::object session, std::shared_ptr<const Memories> memories,
                   const OrtLogger* logger) {
  return new Ep(std::move(name), std::move(session), std::move(memories), logger);
}

void release_ep(ort::Ep* ep) {
  if (interpreter_is_running()) delete static_cast<Ep*>(ep);
}

}  // namespace ortcore::bridge
