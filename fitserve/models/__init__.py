"""From a name to a local GGUF file: a path, a hub repository, or a model that another program downloaded.

Start at `resolve.py`. The server's own process never imports huggingface_hub or numpy, so `hub/fetch.py` leaves
downloads and imports to a child process.
"""
