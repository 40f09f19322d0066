// cuDNN's backend API. A descriptor is a table of attributes, and a plan interprets its graph.
// test_real_libraries.py shows the same descriptions to the real library.

#include <cudnn.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "standin.h"

using namespace standin;

#define CHECK(condition) \
  if (!require(condition, std::string(__func__) + ": " #condition)) return CUDNN_STATUS_BAD_PARAM

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

namespace {

using Numbers = std::vector<int64_t>;
constexpr int64_t kWorkspace = 1024;
// The heuristic suggests the first three, and the third is the quickest without tensor cores.
enum Engine { kTensorCore, kPlain, kQuick, kFallback };

// Of the real engines for an H100, only a fallback promises to keep a NaN. The others may drop it.
bool keeps_nan(int engine) {
  return engine == kFallback || (engine == kPlain && getenv("STANDIN_STRICT_NAN"));
}

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<int, Numbers> numbers = {};
  std::map<int, std::vector<Descriptor>> parts = {};
  bool finalized = false;
  int engine = 0;

  int64_t number(int name) const { return numbers.contains(name) ? numbers.at(name)[0] : 0; }
  const Descriptor& part(int name) const { return parts.at(name)[0]; }
};

Descriptor& own(cudnnBackendDescriptor_t handle) { return *reinterpret_cast<Descriptor*>(handle); }

// Steps to the next index of a shape, and returns false after the last.
bool advance(Numbers& index, const Numbers& shape) {
  for (size_t axis = shape.size(); axis-- > 0; index[axis] = 0) {
    if (++index[axis] < shape[axis]) return true;
  }
  return false;
}

struct View {
  Type type;
  Numbers shape, strides;
  void* data;

  int64_t at(const Numbers& index) const {
    int64_t offset = 0;
    for (size_t i = 0; i < shape.size(); ++i) offset += shape[i] == 1 ? 0 : index[i] * strides[i];
    return offset;
  }
  int64_t span() const {
    int64_t last = 0;
    for (size_t i = 0; i < shape.size(); ++i) last += (shape[i] - 1) * strides[i];
    return last + 1;
  }
  float operator[](const Numbers& index) const { return load(type, data, at(index)); }

  template <class Compute>
  void fill(Compute compute) const {
    Numbers index(shape.size());
    do store(type, data, at(index), compute(index));
    while (advance(index, shape));
  }
};

struct Run {
  std::map<int64_t, void*> pointers;
  bool tf32, strict_nan;
  float scale = 0;
  bool valid = true;
  std::map<int64_t, std::vector<float>> virtuals = {};

  View view(const Descriptor& operation, int name) {
    const Descriptor& tensor = operation.part(name);
    const int64_t type = tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
    const int64_t uid = tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
    View view{type == CUDNN_DATA_FLOAT  ? Type::Float
              : type == CUDNN_DATA_HALF ? Type::Half
                                        : Type::Bfloat,
              tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
              tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES), pointers[uid]};
    if (tensor.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {
      virtuals[uid].resize(view.span());
      view.data = virtuals[uid].data();
    } else {
      const bool aligned =
          uintptr_t(view.data) % tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0;
      valid &= require(aligned && accessible(view.data, view.span() * width(view.type)),
                       "cuDNN was given memory that is misaligned, or not its device's");
    }
    return view;
  }

  void convolve(const Descriptor& op) {
    const View x = view(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X);
    const View w = view(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W);
    const View y = view(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y);
    const auto& settings = op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC).numbers;
    const Numbers& strides = settings.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    const Numbers& dilations = settings.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    const Numbers& before = settings.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    const Numbers kernel(w.shape.begin() + 2, w.shape.end());
    for (size_t i = 0; i < kernel.size(); ++i) {
      const int64_t padded =
          x.shape[i + 2] + before[i] + settings.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS)[i];
      const int64_t outputs = (padded - (kernel[i] - 1) * dilations[i] - 1) / strides[i] + 1;
      valid &= require(y.shape[i + 2] == outputs, "a convolution's output has the wrong shape");
    }
    if (!valid) return;
    const int64_t depth = w.shape[1], group_filters = w.shape[0] / (x.shape[1] / depth);
    Numbers tap(kernel.size());
    y.fill([&](const Numbers& index) {
      double sum = 0;
      do {
        int64_t from = index[0] * x.strides[0] + index[1] / group_filters * depth * x.strides[1];
        int64_t by = index[1] * w.strides[0];
        bool inside = true;
        for (size_t i = 0; i < tap.size(); ++i) {
          const int64_t place = index[i + 2] * strides[i] - before[i] + tap[i] * dilations[i];
          inside &= 0 <= place && place < x.shape[i + 2];
          from += place * x.strides[i + 2];
          by += tap[i] * w.strides[i + 2];
        }
        for (int64_t c = 0; inside && c < depth; ++c) {
          const float value = load(x.type, x.data, from + c * x.strides[1]);
          sum += (tf32 ? to_tf32(value) : value) * load(w.type, w.data, by + c * w.strides[1]);
        }
      } while (advance(tap, kernel));
      return sum;
    });
  }

  void pointwise(const Descriptor& op) {
    const auto& settings = op.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const bool adds = settings.number(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_ADD;
    const View x = view(op, CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const View y = view(op, CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    const View b = adds ? view(op, CUDNN_ATTR_OPERATION_POINTWISE_BDESC) : x;
    const bool propagates =
        strict_nan && settings.number(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION) == CUDNN_PROPAGATE_NAN;
    const auto relu = [=](float v) { return v > 0 || (propagates && v != v) ? v : 0; };
    if (valid) y.fill([&](auto& i) { return adds ? x[i] + b[i] : relu(x[i]); });
  }

  void attend(const Descriptor& op) {
    const View q = view(op, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC);
    const View k = view(op, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC);
    const View v = view(op, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
    const View y = view(op, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC);
    if (!valid) return;
    count("cuDNN attention");
    std::vector<double> weights(k.shape[2]);
    y.fill([&](const Numbers& i) {
      double sum = 0, total = 0;
      for (int64_t key = 0; key < k.shape[2]; ++key) {
        if (i[3] == 0) {
          double score = 0;
          for (int64_t c = 0; c < q.shape[3]; ++c) {
            score += q[{i[0], i[1], i[2], c}] * k[{i[0], i[1], key, c}];
          }
          weights[key] = std::exp(score * scale);
        }
        sum += weights[key] * v[{i[0], i[1], key, i[3]}];
        total += weights[key];
      }
      return sum / total;
    });
  }
};

}  // namespace

size_t cudnnGetVersion() {
  const char* given = getenv("STANDIN_CUDNN_VERSION");
  return given ? atoi(given) : CUDNN_VERSION;
}

const char* cudnnGetErrorString(cudnnStatus_t) { return "a stand-in's refusal"; }

void cudnnGetLastErrorString(char* message, size_t) { message[0] = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  CHECK(current_device() >= 0);
  *handle = new cudnnContext{current_device()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  CHECK(type != CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR || cudnnGetVersion() >= 91300);
  *handle = reinterpret_cast<cudnnBackendDescriptor_t>(new Descriptor{type});
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  if (const int64_t context = own(handle).number(CUDNN_ATTR_EXECUTION_PLAN_HANDLE)) {
    CHECK(reinterpret_cast<cudnnContext*>(context)->device == current_device());
    count("cuDNN plans destroyed");
  }
  delete &own(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  Descriptor& descriptor = own(handle);
  CHECK(!descriptor.finalized && count > 0);
  for (int64_t i = 0; i < count; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      const Descriptor& part = own(static_cast<const cudnnBackendDescriptor_t*>(values)[i]);
      CHECK(part.finalized);
      descriptor.parts[name].push_back(part);
    } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
               type == CUDNN_TYPE_HANDLE) {
      descriptor.numbers[name].push_back(static_cast<const int64_t*>(values)[i]);
    } else if (type == CUDNN_TYPE_BOOLEAN) {
      descriptor.numbers[name].push_back(static_cast<const bool*>(values)[i]);
    } else {
      descriptor.numbers[name].push_back(static_cast<const int32_t*>(values)[i]);
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor& descriptor = own(handle);
  if (descriptor.type == CUDNN_BACKEND_TENSOR_DESCRIPTOR) {
    const Numbers& shape = descriptor.numbers[CUDNN_ATTR_TENSOR_DIMENSIONS];
    CHECK((shape.size() == 4 || shape.size() == 5) && std::ranges::min(shape) > 0);
  } else if (descriptor.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
    CHECK(descriptor.number(CUDNN_ATTR_OPERATIONGRAPH_HANDLE));
    if (getenv("STANDIN_NO_FUSION") && descriptor.parts[CUDNN_ATTR_OPERATIONGRAPH_OPS].size() > 1) {
      return CUDNN_STATUS_NOT_SUPPORTED_GRAPH_PATTERN;
    }
  } else if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    CHECK(descriptor.number(CUDNN_ATTR_EXECUTION_PLAN_HANDLE) && current_device() >= 0);
  }
  descriptor.finalized = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t* count, void* values) {
  const Descriptor& descriptor = own(handle);
  CHECK(descriptor.finalized && wanted > 0);
  auto* targets = static_cast<cudnnBackendDescriptor_t*>(values);
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    const bool falls_back =
        descriptor.number(CUDNN_ATTR_ENGINEHEUR_MODE) == CUDNN_HEUR_MODE_FALLBACK;
    *count = falls_back ? 1 : std::min<int64_t>(wanted, kFallback);
    for (int i = 0; i < *count; ++i) {
      CHECK(own(targets[i]).type == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
      own(targets[i]) = {
          own(targets[i]).type, {}, descriptor.parts, true, falls_back ? kFallback : i};
    }
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    CHECK(own(targets[0]).type == CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    own(targets[0]) = {CUDNN_BACKEND_ENGINE_DESCRIPTOR, {}, {}, true, descriptor.engine};
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    CHECK(type == CUDNN_TYPE_NUMERICAL_NOTE);
    const bool strict = keeps_nan(descriptor.engine);
    *static_cast<cudnnBackendNumericalNote_t*>(values) =
        strict ? CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP : CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    *count = strict || descriptor.engine == kTensorCore;
  } else if (name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE) {
    *count = 0;
  } else {
    CHECK(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64);
    const int engine = descriptor.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).engine;
    *static_cast<int64_t*>(values) = engine == kFallback ? 0 : kWorkspace;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant) {
  count(__func__);
  const Descriptor& pack = own(variant);
  CHECK(handle->device == current_device() && own(plan).finalized && pack.finalized);
  const Descriptor& configuration = own(plan).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const auto operations = configuration.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
                              .parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  const Numbers& uids = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const Numbers& pointers = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  CHECK(uids.size() == pointers.size());
  const int engine = configuration.engine;
  Run run{{}, engine == kTensorCore, keeps_nan(engine)};
  for (size_t i = 0; i < uids.size(); ++i)
    run.pointers[uids[i]] = reinterpret_cast<void*>(pointers[i]);
  if (operations[0].type == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR) {
    const Descriptor& scale = operations[0].part(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC);
    CHECK(scale.number(CUDNN_ATTR_TENSOR_IS_BY_VALUE));
    run.scale = *static_cast<float*>(run.pointers.at(scale.number(CUDNN_ATTR_TENSOR_UNIQUE_ID)));
  }
  void* workspace = reinterpret_cast<void*>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
  CHECK(engine == kFallback || accessible(workspace, kWorkspace));
  const auto work = [=]() mutable {
    count("cuDNN engine " + std::to_string(engine));
    if (engine != kQuick && engine != kTensorCore) count("tick");
    if (engine != kFallback) memset(workspace, 0xff, kWorkspace);
    for (const Descriptor& op : operations) {
      if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) run.convolve(op);
      if (op.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) run.pointwise(op);
      if (op.type == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR) run.attend(op);
    }
  };
  return enqueue(handle->stream, work) ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}
