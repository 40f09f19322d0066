// cuBLASLt, column-major, with three algorithms of which the second is the quickest.

#include <cublasLt.h>

#include <cmath>
#include <cstdlib>
#include <vector>

#include "standin.h"

using namespace standin;

#define CHECK(condition)                                            \
  if (!require(condition, std::string(__func__) + ": " #condition)) \
  return CUBLAS_STATUS_INVALID_VALUE

namespace {

constexpr int kAlgorithms = 3;
constexpr size_t kWorkspace = 4096;

struct Layout {
  Type type;
  int64_t rows, columns, pitch;
  int32_t batch = 1;
  int64_t stride = 0;

  size_t nbytes() const {
    return ((batch - 1) * stride + (columns - 1) * pitch + rows) * width(type);
  }
};

struct Operation {
  cublasComputeType_t compute;
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK, alignments[4] = {256, 256, 256, 256};
};

template <class T>
T& as(void* handle) {
  return *static_cast<T*>(handle);
}

template <class T>
cublasStatus_t assign(T& field, const void* value, size_t nbytes) {
  CHECK(nbytes == sizeof(T));
  memcpy(&field, value, nbytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(void* handle) {
  delete static_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

void multiply(const Operation& op, float alpha, const void* a, const Layout& la, const void* b,
              const Layout& lb, float beta, const void* c, void* d, const Layout& ld) {
  const int64_t depth = op.transpose_a ? la.rows : la.columns;
  const auto rows_of = [&](const void* x, const Layout& layout, int64_t item, bool by_column) {
    const int64_t count = by_column ? layout.columns : layout.rows;
    std::vector<float> rows(count * depth);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t at = by_column ? i * layout.pitch + k : k * layout.pitch + i;
        const float value = load(layout.type, x, item * layout.stride + at);
        rows[i * depth + k] = op.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? to_tf32(value) : value;
      }
    }
    return rows;
  };
  for (int64_t item = 0; item < ld.batch; ++item) {
    const auto left = rows_of(a, la, item, op.transpose_a);
    const auto right = rows_of(b, lb, item, !op.transpose_b);
    for (int64_t j = 0; j < ld.columns; ++j) {
      for (int64_t i = 0; i < ld.rows; ++i) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += left[i * depth + k] * right[j * depth + k];
        const int64_t at = item * ld.stride + j * ld.pitch + i;
        sum = alpha * sum + (beta == 0 ? 0 : beta * load(ld.type, c, at));
        if (op.epilogue & CUBLASLT_EPILOGUE_BIAS) sum += load(ld.type, op.bias, i);
        // The activations are as poor as the documents allow: no NaN, and a tanh of 11 bits.
        if (op.epilogue & CUBLASLT_EPILOGUE_RELU) sum = std::fmax(sum, 0);
        if (op.epilogue & CUBLASLT_EPILOGUE_GELU) {
          const double inner = std::sqrt(2 / M_PI) * (sum + 0.044715 * sum * sum * sum);
          sum *= 0.5 * (1 + double(_Float16(std::tanh(inner))));
        }
        store(ld.type, d, at, sum);
      }
    }
  }
}

}  // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusName(cublasStatus_t) { return "a stand-in's refusal"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  CHECK(current_device() >= 0);
  *handle = reinterpret_cast<cublasLtHandle_t>(new int(current_device()));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  CHECK(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF);
  CHECK(rows > 0 && columns > 0 && pitch >= int64_t(rows));
  const Type own = type == CUDA_R_32F   ? Type::Float
                   : type == CUDA_R_16F ? Type::Half
                                        : Type::Bfloat;
  *layout = reinterpret_cast<cublasLtMatrixLayout_t>(
      new Layout{own, int64_t(rows), int64_t(columns), pitch});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t nbytes) {
  Layout& layout = as<Layout>(handle);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(layout.batch, value, nbytes);
  CHECK(name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
  return assign(layout.stride, value, nbytes);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return destroy<Layout>(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  CHECK(compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32);
  CHECK(scale == CUDA_R_32F);
  *handle = reinterpret_cast<cublasLtMatmulDesc_t>(new Operation{compute});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t nbytes) {
  Operation& op = as<Operation>(handle);
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return assign(op.transpose_a, value, nbytes);
  if (name == CUBLASLT_MATMUL_DESC_TRANSB) return assign(op.transpose_b, value, nbytes);
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) return assign(op.epilogue, value, nbytes);
  CHECK(name == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  return assign(op.bias, value, nbytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return destroy<Operation>(handle);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  *handle = reinterpret_cast<cublasLtMatmulPreference_t>(new Preference);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t nbytes) {
  Preference& own = as<Preference>(handle);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(own.workspace, value, nbytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(own.reductions, value, nbytes);
  const int operand = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  CHECK(0 <= operand && operand < 4);
  return assign(own.alignments[operand], value, nbytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return destroy<Preference>(handle);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* returned) {
  CHECK(as<int>(handle) == current_device() && wanted > 0);
  const Preference& own = as<Preference>(preference);
  if (getenv("STANDIN_NO_FUSION") &&
      as<Operation>(operation).epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  for (*returned = 0; *returned < std::min(wanted, kAlgorithms); ++*returned) {
    cublasLtMatmulHeuristicResult_t& result = results[*returned] = {};
    result.workspaceSize = own.workspace >= kWorkspace ? kWorkspace : 0;
    result.algo = {{uint64_t(*returned), own.alignments[0], result.workspaceSize}};
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspace_nbytes, cudaStream_t stream) {
  count(__func__);
  const Operation op = as<Operation>(operation);
  const Layout la = as<Layout>(a_layout), lb = as<Layout>(b_layout), ld = as<Layout>(d_layout);
  CHECK(as<int>(handle) == current_device() && c_layout == d_layout);
  CHECK(la.type == ld.type && lb.type == ld.type && la.batch == ld.batch && lb.batch == ld.batch);
  CHECK(op.compute == CUBLAS_COMPUTE_32F || ld.type == Type::Float);
  CHECK((op.transpose_a ? la.columns : la.rows) == ld.rows);
  CHECK((op.transpose_b ? lb.rows : lb.columns) == ld.columns);
  CHECK((op.transpose_a ? la.rows : la.columns) == (op.transpose_b ? lb.columns : lb.rows));
  CHECK(bool(op.epilogue & CUBLASLT_EPILOGUE_BIAS) == bool(op.bias));
  CHECK(op.epilogue == CUBLASLT_EPILOGUE_DEFAULT || !(op.epilogue & CUBLASLT_EPILOGUE_DEFAULT));
  CHECK((uintptr_t(a) | uintptr_t(b) | uintptr_t(c) | uintptr_t(d)) % algo->data[1] == 0);
  CHECK(workspace_nbytes >= algo->data[2] && uintptr_t(workspace) % 256 == 0 && d != a && d != b);
  const float scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  const auto work = [=, algorithm = algo->data[0]] {
    const bool live = accessible(a, la.nbytes()) && accessible(b, lb.nbytes()) &&
                      accessible(c, ld.nbytes()) && accessible(d, ld.nbytes()) &&
                      (!op.bias || accessible(op.bias, ld.rows * width(ld.type))) &&
                      (!workspace_nbytes || accessible(workspace, workspace_nbytes));
    if (!require(live, "cublasLtMatmul was given memory not its device's")) return;
    if (workspace_nbytes) memset(workspace, 0xff, workspace_nbytes);
    count("cublasLt algorithm " + std::to_string(algorithm));
    if (algorithm != 1) count("tick");
    multiply(op, scale, a, la, b, lb, kept, c, d, ld);
  };
  return enqueue(stream, work) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
