# The Python-free part of the CPU provider, shared by its module and by the native tests.

# Compiles every file of kernels/ for one instruction set, into `library`.
function(ortcore_add_instruction_set library name)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${root}/kernels/*.cpp)
  string(TOUPPER ${name} upper_name)
  add_library(kernels_${name} OBJECT ${sources})
  target_include_directories(kernels_${name} PRIVATE ${root})
  target_link_libraries(kernels_${name} PRIVATE ortcore_headers)
  target_compile_definitions(kernels_${name} PRIVATE ORTCORE_ISA=${name} ORTCORE_ISA_${upper_name})
  # Kernels fuse a multiply and an add only where they say so, whatever the compiler.
  target_compile_options(kernels_${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Makes a static library of the kernels, the code that drives them, and the thread pool.
function(ortcore_add_kernels library)
  set(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${root}/math/*.cpp ${root}/parallel/*.cpp ${root}/simd/*.cpp)
  add_library(${library} STATIC ${sources})
  target_include_directories(${library} PUBLIC ${root})
  target_link_libraries(${library} PUBLIC ortcore_headers Threads::Threads)

  ortcore_add_instruction_set(${library} baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    ortcore_add_instruction_set(${library} avx2 -mavx2 -mfma -mf16c)
    ortcore_add_instruction_set(${library} avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
                                -mfma -mf16c)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    ortcore_add_instruction_set(${library} neon)
  endif()
endfunction()
