foreach(subject dtype file guard log safetensors table text)
    rf_unit_test(test_${subject} SOURCES test_${subject}.c LIBRARIES rf_base)
endforeach()
