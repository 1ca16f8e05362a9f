find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN onnxtrain ${bindings})
target_link_libraries(_core PRIVATE onnxtrain)

# The build folder holds a package that can be imported as it stands.
set(package ${PROJECT_BINARY_DIR}/python/onnxtrain)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
set(sources ${CMAKE_CURRENT_SOURCE_DIR}/onnxtrain)
file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${sources}
  onnxtrain/*.py onnxtrain/*.pyi onnxtrain/py.typed)
foreach(name ${names})
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${sources}/${name} ${package}/${name} SYMBOLIC)
endforeach()
