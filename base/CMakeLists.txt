add_library(rf_base STATIC quota.c csv.c dtype.c fetched.c file.c file_write.c fourier.c guard.c json.c json_lines.c
                           log.c mapping.c provenance.c safetensors.c spec.c status.c table.c table_file.c text.c text_file.c)
target_link_libraries(rf_base PUBLIC PkgConfig::jansson m PRIVATE PkgConfig::utf8proc)
