"""llama.cpp's /infill, which editors use for code completion."""
