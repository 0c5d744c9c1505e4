"""All that touches llama.cpp's C API and internals."""
