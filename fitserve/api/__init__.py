"""The HTTP server: the routes of each dialect, the one generation path under them, metrics and the status page."""
