"""Decide what follows a failure, and when to try better settings again."""
