# libringfill.so: the functions that include/ringfill.h and its status.h declare, drawn from the static libraries.
foreach(header ringfill.h ringfill/status.h)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/${header})
    file(READ ${PROJECT_SOURCE_DIR}/include/${header} text)
    string(REGEX MATCHALL "\n[a-z][a-z0-9_ ]* \\**rf_[a-z0-9_]+\\(" declarations "${text}")
    list(TRANSFORM declarations REPLACE ".*[ *](rf_[a-z0-9_]+)\\($" "\\1")
    list(APPEND public ${declarations})
endforeach()
list(APPEND public rf_set_error) # so that a program which also links libringfill_attention has one last message
list(JOIN public "; " names)
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: ${names}; local: *; };\n")
file(CONFIGURE OUTPUT library.c CONTENT "#include <ringfill.h>\n")
list(TRANSFORM public PREPEND LINKER:--undefined=)

add_library(ringfill_library SHARED ${CMAKE_CURRENT_BINARY_DIR}/library.c)
target_link_libraries(ringfill_library INTERFACE MPI::MPI_C
                      PRIVATE rf_calib rf_runtime rf_dist rf_cuda $<$<BOOL:${RINGFILL_HAS_CUDA}>:found::nccl>)
target_link_options(ringfill_library PRIVATE ${public} LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
# Raise SOVERSION in a release that changes a struct of ringfill.h, so that older programs never load it.
set_target_properties(ringfill_library PROPERTIES OUTPUT_NAME ringfill SOVERSION 1
                                                  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_library(ringfill::ringfill ALIAS ringfill_library)
