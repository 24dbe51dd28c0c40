cmake_minimum_required(VERSION 3.18)
project(detect LANGUAGES CXX)

# conda-forge's onnxruntime has a CMake package, but that names a folder without the headers.
find_path(ORT_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

add_executable(detect detect.cpp)
target_compile_features(detect PRIVATE cxx_std_17)
target_include_directories(detect SYSTEM PRIVATE ${ORT_HEADERS})
target_link_libraries(detect PRIVATE ${ORT_LIBRARY} nlohmann_json::nlohmann_json)
# The library may bring a newer libstdc++ than the compiler's.
get_filename_component(ORT_FOLDER ${ORT_LIBRARY} DIRECTORY)
target_link_directories(detect PRIVATE ${ORT_FOLDER})
