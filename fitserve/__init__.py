"""An OpenAI-compatible server for GGUF models that fits them to the memory at hand."""
