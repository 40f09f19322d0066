add_library(ortcore_headers INTERFACE)
target_include_directories(ortcore_headers INTERFACE include)
install(DIRECTORY include DESTINATION ortcore_providers)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_native ${sources})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE ortcore_headers Threads::Threads)
install(TARGETS _native DESTINATION ortcore_providers)
