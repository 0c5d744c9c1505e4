"""One worker process as the front sees it: its calls, its death and its hangs."""
