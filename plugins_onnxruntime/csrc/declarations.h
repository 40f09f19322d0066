// The part of onnxruntime's C interface, version 24, that the bridge uses.
//
// onnxruntime's wheels have no headers, so these declarations are our own. Its tables of functions
// only ever grow at the end, and so a slot's number is the same in every release.
// tests/onnxruntime/outbound/declarations_check.cpp compares all of this with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtCustomOpDomain;
struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtMemoryDevice;
struct OrtMemoryInfo;
struct OrtNode;
struct OrtNodeComputeContext;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtSyncStream;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

namespace ortcore::ort {

inline constexpr uint32_t kApiVersion = 24;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum LoggingLevel : int { kInfo = 1 };
enum HardwareType : int { kCpuHardware, kGpuHardware, kNpuHardware };
enum DeviceType : int { kCpu = 0, kGpu = 1, kNpu = 3 };
enum MemoryType : int { kDefaultMemory = 0, kHostAccessibleMemory = 5 };
enum AllocatorType : int { kDeviceAllocator = 0, kReadOnlyAllocator = 2 };
enum AttributeType : int { kInt = 1, kInts, kFloat, kFloats, kString, kStrings, kTensor = 8 };
enum OperandKind : int { kOptional = 1, kVariadic = 2 };
enum OperandMemory : int { kDefaultOperandMemory = 0 };
enum ValueKind : int { kTensorValue = 1 };
// The numbers are ONNX's up to the first of these, and differ from there on.
enum DataType : int { kAnyType = 0, kFloat4E2M1 = 23, kUInt2 = 24, kInt2 = 25 };

using Status = OrtStatus*;  // Null means success.
using Slot = void (*)();    // An entry of a table, or a function that the bridge leaves out.

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

// The bridge implements the structures from here to `EpFactory`.
struct Allocator {
  uint32_t version = kApiVersion;
  void* (*Alloc)(Allocator*, size_t){};
  void (*Free)(Allocator*, void*){};
  const OrtMemoryInfo* (*Info)(const Allocator*){};
  void* (*Reserve)(Allocator*, size_t){};
  Slot unused[2]{};
};

struct DataTransfer {
  uint32_t ort_version_supported = kApiVersion;
  void (*Release)(DataTransfer*){};
  bool (*CanCopy)(const DataTransfer*, const OrtMemoryDevice*, const OrtMemoryDevice*){};
  Status (*CopyTensors)(DataTransfer*, const OrtValue**, OrtValue**, OrtSyncStream**, size_t){};
};

struct CustomOp {
  uint32_t version = kApiVersion;
  Slot create_kernel{};
  const char* (*GetName)(const CustomOp*){};
  const char* (*GetExecutionProviderType)(const CustomOp*){};
  DataType (*GetInputType)(const CustomOp*, size_t){};
  size_t (*GetInputTypeCount)(const CustomOp*){};
  DataType (*GetOutputType)(const CustomOp*, size_t){};
  size_t (*GetOutputTypeCount)(const CustomOp*){};
  Slot use_kernel[2]{};
  OperandKind (*GetInputCharacteristic)(const CustomOp*, size_t){};
  OperandKind (*GetOutputCharacteristic)(const CustomOp*, size_t){};
  OperandMemory (*GetInputMemoryType)(const CustomOp*, size_t){};
  Slot variadic_input[2]{};
  int (*GetVariadicOutputMinArity)(const CustomOp*){};
  int (*GetVariadicOutputHomogeneity)(const CustomOp*){};
  Slot kernel_with_status[2]{};
  Status (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*){};
  Slot unused[6]{};
};

struct NodeFusionOptions {
  uint32_t ort_version_supported = kApiVersion;
  bool drop_constant_initializers = false;
};

struct NodeComputeInfo {
  uint32_t ort_version_supported = kApiVersion;
  Status (*CreateState)(NodeComputeInfo*, OrtNodeComputeContext*, void**){};
  Status (*Compute)(NodeComputeInfo*, void*, OrtKernelContext*){};
  void (*ReleaseState)(NodeComputeInfo*, void*){};
};

struct Ep {
  uint32_t ort_version_supported = kApiVersion;
  const char* (*GetName)(const Ep*){};
  Status (*GetCapability)(Ep*, const OrtGraph*, OrtEpGraphSupportInfo*){};
  Status (*Compile)(Ep*, const OrtGraph**, const OrtNode**, size_t, NodeComputeInfo**, OrtNode**){};
  void (*ReleaseNodeComputeInfos)(Ep*, NodeComputeInfo**, size_t){};
  Slot unused[9]{};
  Status (*IsConcurrentRunSupported)(Ep*, bool*){};
};

struct EpFactory {
  uint32_t ort_version_supported = kApiVersion;
  const char* (*GetName)(const EpFactory*){};
  const char* (*GetVendor)(const EpFactory*){};
  Status (*GetSupportedDevices)(EpFactory*, const OrtHardwareDevice* const*, size_t, OrtEpDevice**,
                                size_t, size_t*){};
  Status (*CreateEp)(EpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*,
                     size_t, const OrtSessionOptions*, const OrtLogger*, Ep**){};
  void (*ReleaseEp)(EpFactory*, Ep*){};
  uint32_t (*GetVendorId)(const EpFactory*){};
  const char* (*GetVersion)(const EpFactory*){};
  Slot compiled_model_validation{};
  Status (*CreateAllocator)(EpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                            Allocator**){};
  void (*ReleaseAllocator)(EpFactory*, Allocator*){};
  Status (*CreateDataTransfer)(EpFactory*, DataTransfer**){};
  bool (*IsStreamAware)(const EpFactory*){};
  Slot unused[3]{};
  Status (*GetNumCustomOpDomains)(EpFactory*, size_t*){};
  Status (*GetCustomOpDomains)(EpFactory*, OrtCustomOpDomain**, size_t){};
};

// The functions of OrtApi: each one's slot, name, result and parameters.
#define ORTCORE_API_FUNCTIONS(X)                                                                   \
  X(0, CreateStatus, Status, ErrorCode, const char*)                                               \
  X(2, GetErrorMessage, const char*, const OrtStatus*)                                             \
  X(26, CreateCustomOpDomain, Status, const char*, OrtCustomOpDomain**)                            \
  X(27, CustomOpDomain_Add, Status, OrtCustomOpDomain*, const CustomOp*)                           \
  X(51, GetTensorMutableData, Status, OrtValue*, void**)                                           \
  X(55, CastTypeInfoToTensorInfo, Status, const OrtTypeInfo*, const OrtTensorTypeAndShapeInfo**)   \
  X(56, GetOnnxTypeFromTypeInfo, Status, const OrtTypeInfo*, ValueKind*)                           \
  X(57, CreateTensorTypeAndShapeInfo, Status, OrtTensorTypeAndShapeInfo**)                         \
  X(58, SetTensorElementType, Status, OrtTensorTypeAndShapeInfo*, DataType)                        \
  X(59, SetDimensions, Status, OrtTensorTypeAndShapeInfo*, const int64_t*, size_t)                 \
  X(60, GetTensorElementType, Status, const OrtTensorTypeAndShapeInfo*, DataType*)                 \
  X(61, GetDimensionsCount, Status, const OrtTensorTypeAndShapeInfo*, size_t*)                     \
  X(62, GetDimensions, Status, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                 \
  X(63, GetSymbolicDimensions, Status, const OrtTensorTypeAndShapeInfo*, const char**, size_t)     \
  X(70, CompareMemoryInfo, Status, const OrtMemoryInfo*, const OrtMemoryInfo*, int*)               \
  X(90, KernelContext_GetInput, Status, const OrtKernelContext*, size_t, const OrtValue**)         \
  X(91, KernelContext_GetOutput, Status, OrtKernelContext*, size_t, const int64_t*, size_t,        \
    OrtValue**)                                                                                    \
  X(93, ReleaseStatus, void, OrtStatus*)                                                           \
  X(94, ReleaseMemoryInfo, void, OrtMemoryInfo*)                                                   \
  X(96, ReleaseValue, void, OrtValue*)                                                             \
  X(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                           \
  X(127, GetStringTensorElementLength, Status, const OrtValue*, size_t, size_t*)                   \
  X(128, GetStringTensorElement, Status, const OrtValue*, size_t, size_t, void*)                   \
  X(247, Logger_LogMessage, Status, const OrtLogger*, LoggingLevel, const char*, const char*, int, \
    const char*)                                                                                   \
  X(252, GetResizedStringTensorElementBuffer, Status, OrtValue*, size_t, size_t, char**)           \
  X(267, ShapeInferContext_GetInputCount, Status, const OrtShapeInferContext*, size_t*)            \
  X(268, ShapeInferContext_GetInputTypeShape, Status, const OrtShapeInferContext*, size_t,         \
    OrtTensorTypeAndShapeInfo**)                                                                   \
  X(269, ShapeInferContext_GetAttribute, Status, const OrtShapeInferContext*, const char*,         \
    const OrtOpAttr**)                                                                             \
  X(270, ShapeInferContext_SetOutputTypeShape, Status, const OrtShapeInferContext*, size_t,        \
    const OrtTensorTypeAndShapeInfo*)                                                              \
  X(271, SetSymbolicDimensions, Status, OrtTensorTypeAndShapeInfo*, const char**, size_t)          \
  X(272, ReadOpAttr, Status, const OrtOpAttr*, AttributeType, void*, size_t, size_t*)              \
  X(289, GetValueInfoName, Status, const OrtValueInfo*, const char**)                              \
  X(290, GetValueInfoTypeInfo, Status, const OrtValueInfo*, const OrtTypeInfo**)                   \
  X(295, CreateKeyValuePairs, void, OrtKeyValuePairs**)                                            \
  X(296, AddKeyValuePair, void, OrtKeyValuePairs*, const char*, const char*)                       \
  X(298, GetKeyValuePairs, void, const OrtKeyValuePairs*, const char* const**,                     \
    const char* const**, size_t*)                                                                  \
  X(300, ReleaseKeyValuePairs, void, OrtKeyValuePairs*)                                            \
  X(307, HardwareDevice_Type, HardwareType, const OrtHardwareDevice*)                              \
  X(317, GetEpApi, const Slot*, void)                                                              \
  X(320, CreateMemoryInfo_V2, Status, const char*, DeviceType, uint32_t, int32_t, MemoryType,      \
    size_t, AllocatorType, OrtMemoryInfo**)                                                        \
  X(326, ValueInfo_GetInitializerValue, Status, const OrtValueInfo*, const OrtValue**)             \
  X(328, ValueInfo_IsRequiredGraphInput, Status, const OrtValueInfo*, bool*)                       \
  X(331, ValueInfo_IsConstantInitializer, Status, const OrtValueInfo*, bool*)                      \
  X(336, Graph_GetNumOperatorSets, Status, const OrtGraph*, size_t*)                               \
  X(337, Graph_GetOperatorSets, Status, const OrtGraph*, const char**, int64_t*, size_t)           \
  X(340, Graph_GetNumOutputs, Status, const OrtGraph*, size_t*)                                    \
  X(341, Graph_GetOutputs, Status, const OrtGraph*, const OrtValueInfo**, size_t)                  \
  X(344, Graph_GetNumNodes, Status, const OrtGraph*, size_t*)                                      \
  X(345, Graph_GetNodes, Status, const OrtGraph*, const OrtNode**, size_t)                         \
  X(346, Graph_GetParentNode, Status, const OrtGraph*, const OrtNode**)                            \
  X(349, Node_GetName, Status, const OrtNode*, const char**)                                       \
  X(350, Node_GetOperatorType, Status, const OrtNode*, const char**)                               \
  X(351, Node_GetDomain, Status, const OrtNode*, const char**)                                     \
  X(353, Node_GetNumInputs, Status, const OrtNode*, size_t*)                                       \
  X(354, Node_GetInputs, Status, const OrtNode*, const OrtValueInfo**, size_t)                     \
  X(355, Node_GetNumOutputs, Status, const OrtNode*, size_t*)                                      \
  X(356, Node_GetOutputs, Status, const OrtNode*, const OrtValueInfo**, size_t)                    \
  X(357, Node_GetNumImplicitInputs, Status, const OrtNode*, size_t*)                               \
  X(358, Node_GetImplicitInputs, Status, const OrtNode*, const OrtValueInfo**, size_t)             \
  X(359, Node_GetNumAttributes, Status, const OrtNode*, size_t*)                                   \
  X(360, Node_GetAttributes, Status, const OrtNode*, const OrtOpAttr**, size_t)                    \
  X(362, OpAttr_GetTensorAttributeAsOrtValue, Status, const OrtOpAttr*, OrtValue**)                \
  X(363, OpAttr_GetType, Status, const OrtOpAttr*, AttributeType*)                                 \
  X(364, OpAttr_GetName, Status, const OrtOpAttr*, const char**)                                   \
  X(367, Node_GetGraph, Status, const OrtNode*, const OrtGraph**)                                  \
  X(368, Node_GetEpName, Status, const OrtNode*, const char**)                                     \
  X(378, GetTensorData, Status, const OrtValue*, const void**)                                     \
  X(379, GetSessionOptionsConfigEntries, Status, const OrtSessionOptions*, OrtKeyValuePairs**)     \
  X(390, TensorTypeAndShape_HasShape, bool, const OrtTensorTypeAndShapeInfo*)                      \
  X(414, GetTensorElementTypeAndShapeDataReference, Status, const OrtValue*, DataType*,            \
    const int64_t**, size_t*)

// Likewise those of OrtEpApi.
#define ORTCORE_EP_API_FUNCTIONS(X)                                                              \
  X(0, CreateEpDevice, Status, EpFactory*, const OrtHardwareDevice*, const OrtKeyValuePairs*,    \
    const OrtKeyValuePairs*, OrtEpDevice**)                                                      \
  X(2, EpGraphSupportInfo_AddNodesToFuse, Status, OrtEpGraphSupportInfo*, const OrtNode* const*, \
    size_t, const NodeFusionOptions*)                                                            \
  X(5, EpDevice_AddAllocatorInfo, Status, OrtEpDevice*, const OrtMemoryInfo*)                    \
  X(6, MemoryInfo_GetMemoryDevice, const OrtMemoryDevice*, const OrtMemoryInfo*)                 \
  X(7, Value_GetMemoryDevice, const OrtMemoryDevice*, const OrtValue*)                           \
  X(8, MemoryDevice_AreEqual, bool, const OrtMemoryDevice*, const OrtMemoryDevice*)              \
  X(9, MemoryDevice_GetDeviceType, DeviceType, const OrtMemoryDevice*)                           \
  X(10, MemoryDevice_GetMemoryType, MemoryType, const OrtMemoryDevice*)                          \
  X(11, MemoryDevice_GetVendorId, uint32_t, const OrtMemoryDevice*)                              \
  X(12, MemoryDevice_GetDeviceId, uint32_t, const OrtMemoryDevice*)                              \
  X(16, CreateHardwareDevice, Status, HardwareType, uint32_t, uint32_t, const char*,             \
    const OrtKeyValuePairs*, OrtHardwareDevice**)                                                \
  X(17, ReleaseHardwareDevice, void, OrtHardwareDevice*)

// The functions of both tables, by name.
struct Api {
#define ORTCORE_DECLARE(slot, name, Result, ...) Result (*name)(__VA_ARGS__);
  ORTCORE_API_FUNCTIONS(ORTCORE_DECLARE)
  ORTCORE_EP_API_FUNCTIONS(ORTCORE_DECLARE)
#undef ORTCORE_DECLARE
  // Null before onnxruntime 1.30.
  Status (*KernelContext_GetPreallocatedOutput)(const OrtKernelContext*, size_t, OrtValue**);
};

// The one function of a later version. conda-forge has no headers that new, so the test of in-place
// outputs is what checks these numbers.
inline constexpr uint32_t kPreallocatedOutputRelease = 30;
inline constexpr size_t kPreallocatedOutputSlot = 425;

}  // namespace ortcore::ort

// The two symbols that onnxruntime looks for in a plugin library.
extern "C" {
[[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char* name,
                                                            const ortcore::ort::ApiBase* base,
                                                            const OrtLogger* logger,
                                                            ortcore::ort::EpFactory** factories,
                                                            size_t room, size_t* count);
[[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(ortcore::ort::EpFactory* factory);
}
