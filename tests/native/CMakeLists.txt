# Tests of the CPU kernels, the thread pool and the arena. They link the same kernel objects as the
# Python module, but need no Python, so they can also be cross-compiled or built with sanitizers.
option(ORTCORE_EMULATED512 "Also test AVX-512's lane and tile sizes, in portable code" ON)
if(ORTCORE_EMULATED512)
  add_compile_definitions(ORTCORE_WITH_EMULATED512)
  # Its vectors are wider than the machine's, which is slow to optimise and of no use here.
  ortcore_add_instruction_set(emulated512 -O1 -Wno-psabi)
endif()
ortcore_add_kernels(tested_kernels)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources} ${PROJECT_SOURCE_DIR}/providers/csrc/arena.cpp)
target_include_directories(native_tests PRIVATE ${PROJECT_SOURCE_DIR}/providers/csrc)
target_compile_options(native_tests PRIVATE -O1)
target_link_libraries(native_tests PRIVATE tested_kernels)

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
