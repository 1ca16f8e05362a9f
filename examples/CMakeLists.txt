add_executable(example_fit fit.cc)
target_link_libraries(example_fit PRIVATE onnxtrain::onnxtrain)
