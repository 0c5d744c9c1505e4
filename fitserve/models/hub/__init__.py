"""Models on the Hugging Face hub, and their copies in its cache.

`fetch.py` starts a child process, in which `repository.py` does the work.
"""
