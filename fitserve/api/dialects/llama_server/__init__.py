"""Routes that only llama-server and vLLM have."""
