pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

# rf_unit_test(name SOURCES file... LIBRARIES target...): a cmocka program, run by CTest.
function(rf_unit_test name)
    cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
    add_executable(${name} ${test_SOURCES})
    target_link_libraries(${name} PRIVATE ${test_LIBRARIES} PkgConfig::cmocka)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

foreach(folder base kernels scheduler dist model calib eval launch launch/doctor fuzz)
    add_subdirectory(${folder})
endforeach()
if(RINGFILL_HAS_CUDA)
    include(emulator/tests.cmake)
endif()
