rf_unit_test(test_search SOURCES test_search.c LIBRARIES rf_calib)
rf_unit_test(test_texts SOURCES test_texts.c LIBRARIES rf_calib)
