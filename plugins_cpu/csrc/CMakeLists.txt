# The CPU provider's kernels, and its Python module.
include(${CMAKE_CURRENT_SOURCE_DIR}/kernels.cmake)

ortcore_add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  ortcore_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  ortcore_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  ortcore_add_instruction_set(neon)
endif()

if(ORTCORE_PYTHON)
  ortcore_add_kernels(ortcore_kernels)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS engine/*.cpp steps/*.cpp)
  # These see no Python header, so ccache compiles them once for all versions of Python.
  add_library(cpu_steps OBJECT ${sources})
  target_link_libraries(cpu_steps PUBLIC ortcore_kernels)
  pybind11_add_module(cpu_native bindings.cpp)
  set_target_properties(cpu_native PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(cpu_native PRIVATE cpu_steps)
  install(TARGETS cpu_native DESTINATION ortcore_cpu)
endif()
