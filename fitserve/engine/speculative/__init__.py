"""Speculative decoding. A draft token is kept only if sampling picks that very token, so no answer ever changes."""
