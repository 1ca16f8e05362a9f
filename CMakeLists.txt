cmake_minimum_required(VERSION 3.25)
project(onnxtrain VERSION 0.1.0 LANGUAGES C CXX)

option(ONNXTRAIN_PYTHON "Build the Python module" OFF)
option(ONNXTRAIN_TESTS "Build the tests, examples and benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/Dependencies.cmake)

# Records leave out the fields that they do not use.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

add_subdirectory(src)
if(ONNXTRAIN_PYTHON)
  add_subdirectory(python)
endif()
if(ONNXTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tools)
endif()
include(cmake/Install.cmake)
