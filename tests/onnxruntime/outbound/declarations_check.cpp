// Compiles only if the bridge's declarations agree with onnxruntime's own headers.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "declarations.h"

namespace ort = ortcore::ort;

// Maps each of our types to onnxruntime's. The opaque ones are the same already.
template <typename T>
struct Map {
  using Type = T;
};
template <typename T>
using Theirs = typename Map<T>::Type;

template <typename T>
struct Map<T*> {
  using Type = Theirs<T>*;
};
template <typename T>
struct Map<const T> {
  using Type = const Theirs<T>;
};
template <typename Result, typename... Parameters>
struct Map<Result(Parameters...)> {
  using Type = Theirs<Result>(Theirs<Parameters>...);
};

#define SAME_TYPE(ours, theirs) \
  template <>                   \
  struct Map<ort::ours> {       \
    using Type = theirs;        \
  };                            \
  static_assert(sizeof(ort::ours) == sizeof(theirs))

SAME_TYPE(ApiBase, OrtApiBase);
SAME_TYPE(Allocator, OrtAllocator);
SAME_TYPE(DataTransfer, OrtDataTransferImpl);
SAME_TYPE(CustomOp, OrtCustomOp);
SAME_TYPE(NodeFusionOptions, OrtNodeFusionOptions);
SAME_TYPE(NodeComputeInfo, OrtNodeComputeInfo);
SAME_TYPE(Ep, OrtEp);
SAME_TYPE(EpFactory, OrtEpFactory);
SAME_TYPE(ErrorCode, OrtErrorCode);
SAME_TYPE(LoggingLevel, OrtLoggingLevel);
SAME_TYPE(HardwareType, OrtHardwareDeviceType);
SAME_TYPE(DeviceType, OrtMemoryInfoDeviceType);
SAME_TYPE(MemoryType, OrtDeviceMemoryType);
SAME_TYPE(AllocatorType, OrtAllocatorType);
SAME_TYPE(AttributeType, OrtOpAttrType);
SAME_TYPE(OperandKind, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(OperandMemory, OrtMemType);
SAME_TYPE(ValueKind, ONNXType);
SAME_TYPE(DataType, ONNXTensorElementDataType);

// Their functions may also be noexcept. Those that return a table of functions differ only in that.
template <typename Ours, typename Real>
constexpr bool kAgree = std::is_convertible_v<Real, Theirs<Ours>>;
template <typename... Parameters, typename Real>
constexpr bool kAgree<const ort::Slot* (*)(Parameters...), Real> =
    std::is_invocable_r_v<const void*, Real, Parameters...>;

#define SAME_FUNCTION(Table, slot, name)                            \
  static_assert(offsetof(Table, name) == slot * sizeof(ort::Slot)); \
  static_assert(kAgree<decltype(ort::Api::name), decltype(Table::name)>);
#define IN_API(slot, name, ...) SAME_FUNCTION(OrtApi, slot, name)
#define IN_EP_API(slot, name, ...) SAME_FUNCTION(OrtEpApi, slot, name)
ORTCORE_API_FUNCTIONS(IN_API)
ORTCORE_EP_API_FUNCTIONS(IN_EP_API)

#define SAME_MEMBER(Struct, name)                                                    \
  static_assert(offsetof(ort::Struct, name) == offsetof(Theirs<ort::Struct>, name)); \
  static_assert(kAgree<decltype(ort::Struct::name), decltype(Theirs<ort::Struct>::name)>)

SAME_MEMBER(ApiBase, GetApi);
SAME_MEMBER(ApiBase, GetVersionString);
SAME_MEMBER(Allocator, version);
SAME_MEMBER(Allocator, Alloc);
SAME_MEMBER(Allocator, Free);
SAME_MEMBER(Allocator, Info);
SAME_MEMBER(Allocator, Reserve);
SAME_MEMBER(DataTransfer, ort_version_supported);
SAME_MEMBER(DataTransfer, Release);
SAME_MEMBER(DataTransfer, CanCopy);
SAME_MEMBER(DataTransfer, CopyTensors);
SAME_MEMBER(CustomOp, version);
SAME_MEMBER(CustomOp, GetName);
SAME_MEMBER(CustomOp, GetExecutionProviderType);
SAME_MEMBER(CustomOp, GetInputType);
SAME_MEMBER(CustomOp, GetInputTypeCount);
SAME_MEMBER(CustomOp, GetOutputType);
SAME_MEMBER(CustomOp, GetOutputTypeCount);
SAME_MEMBER(CustomOp, GetInputCharacteristic);
SAME_MEMBER(CustomOp, GetOutputCharacteristic);
SAME_MEMBER(CustomOp, GetInputMemoryType);
SAME_MEMBER(CustomOp, GetVariadicOutputMinArity);
SAME_MEMBER(CustomOp, GetVariadicOutputHomogeneity);
SAME_MEMBER(CustomOp, InferOutputShapeFn);
SAME_MEMBER(NodeFusionOptions, ort_version_supported);
SAME_MEMBER(NodeFusionOptions, drop_constant_initializers);
SAME_MEMBER(NodeComputeInfo, ort_version_supported);
SAME_MEMBER(NodeComputeInfo, CreateState);
SAME_MEMBER(NodeComputeInfo, Compute);
SAME_MEMBER(NodeComputeInfo, ReleaseState);
SAME_MEMBER(Ep, ort_version_supported);
SAME_MEMBER(Ep, GetName);
SAME_MEMBER(Ep, GetCapability);
SAME_MEMBER(Ep, Compile);
SAME_MEMBER(Ep, ReleaseNodeComputeInfos);
SAME_MEMBER(Ep, IsConcurrentRunSupported);
SAME_MEMBER(EpFactory, ort_version_supported);
SAME_MEMBER(EpFactory, GetName);
SAME_MEMBER(EpFactory, GetVendor);
SAME_MEMBER(EpFactory, GetSupportedDevices);
SAME_MEMBER(EpFactory, CreateEp);
SAME_MEMBER(EpFactory, ReleaseEp);
SAME_MEMBER(EpFactory, GetVendorId);
SAME_MEMBER(EpFactory, GetVersion);
SAME_MEMBER(EpFactory, CreateAllocator);
SAME_MEMBER(EpFactory, ReleaseAllocator);
SAME_MEMBER(EpFactory, CreateDataTransfer);
SAME_MEMBER(EpFactory, IsStreamAware);
SAME_MEMBER(EpFactory, GetNumCustomOpDomains);
SAME_MEMBER(EpFactory, GetCustomOpDomains);

#define SAME_VALUE(ours, theirs) \
  static_assert(static_cast<int>(ort::ours) == static_cast<int>(theirs))

SAME_VALUE(kApiVersion, ORT_API_VERSION);
SAME_VALUE(kFail, ORT_FAIL);
SAME_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_VALUE(kInfo, ORT_LOGGING_LEVEL_INFO);
SAME_VALUE(kCpuHardware, OrtHardwareDeviceType_CPU);
SAME_VALUE(kGpuHardware, OrtHardwareDeviceType_GPU);
SAME_VALUE(kNpuHardware, OrtHardwareDeviceType_NPU);
SAME_VALUE(kCpu, OrtMemoryInfoDeviceType_CPU);
SAME_VALUE(kGpu, OrtMemoryInfoDeviceType_GPU);
SAME_VALUE(kNpu, OrtMemoryInfoDeviceType_NPU);
SAME_VALUE(kDefaultMemory, OrtDeviceMemoryType_DEFAULT);
SAME_VALUE(kHostAccessibleMemory, OrtDeviceMemoryType_HOST_ACCESSIBLE);
SAME_VALUE(kDeviceAllocator, OrtDeviceAllocator);
SAME_VALUE(kReadOnlyAllocator, OrtReadOnlyAllocator);
SAME_VALUE(kInt, ORT_OP_ATTR_INT);
SAME_VALUE(kInts, ORT_OP_ATTR_INTS);
SAME_VALUE(kFloat, ORT_OP_ATTR_FLOAT);
SAME_VALUE(kFloats, ORT_OP_ATTR_FLOATS);
SAME_VALUE(kString, ORT_OP_ATTR_STRING);
SAME_VALUE(kStrings, ORT_OP_ATTR_STRINGS);
SAME_VALUE(kTensor, ORT_OP_ATTR_TENSOR);
SAME_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_VALUE(kVariadic, INPUT_OUTPUT_VARIADIC);
SAME_VALUE(kDefaultOperandMemory, OrtMemTypeDefault);
SAME_VALUE(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_VALUE(kTensorValue, ONNX_TYPE_TENSOR);
SAME_VALUE(kFloat4E2M1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1);
SAME_VALUE(kUInt2, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2);
SAME_VALUE(kInt2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2);

static_assert(kAgree<decltype(&CreateEpFactories), CreateEpApiFactoriesFn>);
static_assert(kAgree<decltype(&ReleaseEpFactory), ReleaseEpApiFactoryFn>);
