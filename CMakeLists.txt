cmake_minimum_required(VERSION 3.22)
project(ortcore LANGUAGES CXX)

option(ORTCORE_WERROR "Treat compiler warnings as errors" OFF)
option(ORTCORE_PYTHON "Build the Python modules" ON)
option(ORTCORE_TESTS "Define the target native_tests, which is not built by default" OFF)
set(ORTCORE_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between instruction sets, and triples the link time.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

add_compile_options(-Wall -Wextra $<$<BOOL:${ORTCORE_WERROR}>:-Werror>)
if(ORTCORE_SANITIZE)
  add_compile_options(-fsanitize=${ORTCORE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${ORTCORE_SANITIZE})
endif()

find_package(Threads REQUIRED)
if(ORTCORE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
endif()

add_subdirectory(providers/csrc)
add_subdirectory(plugins_cpu/csrc)
if(ORTCORE_PYTHON)
  add_subdirectory(plugins_onnxruntime/csrc)
endif()
if(ORTCORE_TESTS)
  enable_testing()
  add_subdirectory(tests/native EXCLUDE_FROM_ALL)
endif()
