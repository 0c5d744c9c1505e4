# The binding turns llama.cpp's "common" library on, and it is two fifths of the compile.
# Only the benchmarks' llama-server links to it.
set(LLAMA_BUILD_COMMON OFF)
