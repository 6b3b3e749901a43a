"""INT8 quantization: calibration data, activation ranges, Q/DQ placement and per-layer sensitivity."""
