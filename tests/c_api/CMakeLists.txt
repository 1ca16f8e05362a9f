# Programs that tests/python/test_c_api.py runs on its files.
foreach(source published_mlp.c ort_shape.cc)
  cmake_path(GET source STEM name)
  add_executable(check_${name} ${source})
  target_link_libraries(check_${name} PRIVATE onnxtrain::onnxtrain)
  target_compile_options(check_${name} PRIVATE -Wpedantic)
endforeach()
