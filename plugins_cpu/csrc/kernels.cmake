# The Python-free part of the CPU provider, shared by its module and by the native tests.

# Compiles every file of kernels/ for one instruction set, as the target kernels_<name>. Further
# arguments are compiler options.
function(ortcore_add_instruction_set name)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${root}/kernels/*.cpp)
  string(TOUPPER ${name} upper_name)
  add_library(kernels_${name} OBJECT ${sources})
  target_include_directories(kernels_${name} PRIVATE ${root})
  target_link_libraries(kernels_${name} PRIVATE ortcore_headers)
  target_compile_definitions(kernels_${name} PRIVATE ORTCORE_ISA=${name} ORTCORE_ISA_${upper_name})
  # Kernels fuse a multiply and an add only where they say so, whatever the compiler.
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  set_property(GLOBAL APPEND PROPERTY ORTCORE_KERNEL_OBJECTS $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Makes a static library of the instruction sets added so far, the code that calls their kernels,
# and the thread pool.
function(ortcore_add_kernels library)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${root}/math/*.cpp ${root}/parallel/*.cpp ${root}/simd/*.cpp)
  add_library(${library} STATIC ${sources})
  target_include_directories(${library} PUBLIC ${root})
  target_link_libraries(${library} PUBLIC ortcore_headers Threads::Threads)
  get_property(objects GLOBAL PROPERTY ORTCORE_KERNEL_OBJECTS)
  target_sources(${library} PRIVATE ${objects})
endfunction()
