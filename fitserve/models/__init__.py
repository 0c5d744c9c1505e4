"""From a name to a local GGUF file: a path, a hub repository, or a model that another program downloaded.

Start at `resolve.py`. The server's own process never imports numpy or the hub's HTTP client, so `hub/fetch.py` leaves
downloads and imports to a child process.
"""
