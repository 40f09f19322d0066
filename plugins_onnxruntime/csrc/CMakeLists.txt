# One file is both the plugin library that onnxruntime loads and a Python extension module.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_library ${sources})
# Parsing pybind11 takes most of the time, so do it once.
set_target_properties(_library PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_library PRIVATE ortcore_headers)
install(TARGETS _library DESTINATION ortcore_onnxruntime/_outbound)
