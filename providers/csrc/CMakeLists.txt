add_library(ortcore_headers INTERFACE)
target_include_directories(ortcore_headers INTERFACE include)
install(DIRECTORY include DESTINATION ortcore_providers)

if(NOT ORTCORE_PYTHON)
  return()
endif()

set(stub ${CMAKE_CURRENT_SOURCE_DIR}/../ortcore_providers/_native.pyi)
set(script ${CMAKE_CURRENT_SOURCE_DIR}/write_docstrings.py)
add_custom_command(
  OUTPUT docstrings.h
  COMMAND Python::Interpreter ${script} ${stub} docstrings.h
  DEPENDS ${script} ${stub})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_native ${sources} ${CMAKE_CURRENT_BINARY_DIR}/docstrings.h)
target_include_directories(_native PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(_native PRIVATE ortcore_headers Threads::Threads)
install(TARGETS _native DESTINATION ortcore_providers)
