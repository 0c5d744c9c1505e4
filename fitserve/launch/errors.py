class LaunchError(Exception):
    """Names the cause and the fix."""
