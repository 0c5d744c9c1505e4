"""Guess tokens ahead. One is kept only if sampling picks that very token, so guessing never changes an answer."""
