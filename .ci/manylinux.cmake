# A CMake toolchain for manylinux_2_28, from the conda-forge packages that .ci/wheels installs.
set(prefix ${CMAKE_CURRENT_LIST_DIR}/../build/wheels)
cmake_path(NORMAL_PATH prefix)
set(CMAKE_CXX_COMPILER ${prefix}/toolchain/bin/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER_LAUNCHER ${prefix}/toolchain/bin/ccache)

# Plugins exchange objects and exceptions with our modules, so all must share the system's libstdc++.
# Link to the oldest one that the tag allows, and take the few newer functions, hidden, from the
# compiler's archive. The manylinux images do the same.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-nostdlib++ -Wl,--exclude-libs,libstdc++.a")
set(CMAKE_CXX_STANDARD_LIBRARIES "${prefix}/libstdc++/lib/libstdc++.so.6 -l:libstdc++.a")
# conda-forge's own specs would add the toolchain's folder to each module's search path.
string(APPEND CMAKE_MODULE_LINKER_FLAGS_INIT " -specs=builtin.specs")
