# Installs the library and the command, with the shared libraries that they need. A wheel takes
# the "runtime" component and lays it out in the same way inside the package.

set_target_properties(onnxtrain PROPERTIES INSTALL_RPATH "$ORIGIN/onnxtrain")
set_target_properties(onnxtrain_command PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

install(TARGETS onnxtrain EXPORT onnxtrain
  LIBRARY DESTINATION lib COMPONENT runtime)
install(TARGETS onnxtrain_command RUNTIME DESTINATION bin COMPONENT runtime)
if(ONNXTRAIN_PYTHON)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION . COMPONENT runtime)
endif()

# A wheel cannot hold links, so each library is copied once, under the name that is asked for.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:onnxtrain> RESOLVED_DEPENDENCIES_VAR needed
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
  foreach(library ${needed})
    cmake_path(GET library FILENAME name)
    file(REAL_PATH ${library} original)
    file(INSTALL ${original} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/onnxtrain RENAME ${name})
  endforeach()
]] COMPONENT runtime)

install(DIRECTORY include/ DESTINATION include COMPONENT development)
install(EXPORT onnxtrain NAMESPACE onnxtrain:: FILE onnxtrainConfig.cmake
  DESTINATION lib/cmake/onnxtrain COMPONENT development)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(onnxtrainConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/onnxtrainConfigVersion.cmake
  DESTINATION lib/cmake/onnxtrain COMPONENT development)
configure_file(cmake/onnxtrain.pc.in onnxtrain.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/onnxtrain.pc DESTINATION lib/pkgconfig COMPONENT development)
