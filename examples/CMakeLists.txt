foreach(source fit.cc first_step.c ort_session.cc federated.cc)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE onnxtrain::onnxtrain)
endforeach()

add_library(example_custom_ops MODULE custom_ops.c)
target_include_directories(example_custom_ops PRIVATE ${PROJECT_SOURCE_DIR}/include)
