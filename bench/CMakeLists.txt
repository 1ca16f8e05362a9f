add_executable(matmul_bench matmul.cc)
target_link_libraries(matmul_bench PRIVATE onnxtrain_engine)
target_include_directories(matmul_bench PRIVATE .)
