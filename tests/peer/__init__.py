"""Tests beside llama-server, which `make test-peer` compiles from the installed engine."""
