find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(engine_tests ${sources})
target_link_libraries(engine_tests PRIVATE onnxtrain_engine GTest::gtest_main)
# GoogleTest may be built for a newer libstdc++ than the compiler has, and then loads its own.
target_link_options(engine_tests PRIVATE LINKER:--allow-shlib-undefined)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST)
