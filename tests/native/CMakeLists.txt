# Tests of the CPU kernels, the thread pool and the arena that need no Python, so that they can be
# cross-compiled, or built with sanitizers. `make test-native` and `make test-neon` run them.
cmake_minimum_required(VERSION 3.22)
project(ortcore_native_tests LANGUAGES CXX)

set(ORTCORE_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra -Werror)
add_compile_definitions(ORTCORE_WITH_EMULATED512)
if(ORTCORE_SANITIZE)
  add_compile_options(-fsanitize=${ORTCORE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${ORTCORE_SANITIZE})
endif()

set(repository ${CMAKE_CURRENT_SOURCE_DIR}/../..)
find_package(Threads REQUIRED)
add_library(ortcore_headers INTERFACE)
target_include_directories(ortcore_headers INTERFACE ${repository}/providers/csrc/include)
include(${repository}/plugins_cpu/csrc/kernels.cmake)
ortcore_add_kernels(ortcore_kernels)
# Its vectors are wider than the machine's, which is slow to optimise and of no use here.
ortcore_add_instruction_set(ortcore_kernels emulated512 -O1 -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources} ${repository}/providers/csrc/arena.cpp)
target_include_directories(native_tests PRIVATE ${repository}/providers/csrc)
target_compile_options(native_tests PRIVATE -O1)
target_link_libraries(native_tests PRIVATE ortcore_kernels)

enable_testing()
add_test(NAME pool COMMAND native_tests pool)
add_test(NAME arena COMMAND native_tests arena)
foreach(name baseline avx2 avx512 neon emulated512)
  if(TARGET kernels_${name})
    add_test(NAME kernels_${name} COMMAND native_tests kernels)
    set_tests_properties(kernels_${name} PROPERTIES ENVIRONMENT ORTCORE_CPU_ISA=${name}
                                                    SKIP_RETURN_CODE 77)
    if(NOT ORTCORE_SANITIZE)
      add_test(NAME symbols_${name}
               COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSET=${name}
                       "-DOBJECTS=$<TARGET_OBJECTS:kernels_${name}>"
                       -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
    endif()
  endif()
endforeach()
