# The CPU provider's native module.
include(${CMAKE_CURRENT_SOURCE_DIR}/kernels.cmake)

ortcore_add_kernels(ortcore_kernels)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS engine/*.cpp steps/*.cpp)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/bindings.cpp)
  pybind11_add_module(cpu_native bindings.cpp ${sources})
  set_target_properties(cpu_native PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(cpu_native PRIVATE ortcore_kernels)
  install(TARGETS cpu_native DESTINATION ortcore_cpu)
endif()
