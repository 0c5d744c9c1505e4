"""From a Llama-architecture safetensors checkpoint to a Q8_0 GGUF file. What it is unsure of, it refuses."""
