"""One folder for each API that clients speak, with its JSON and its routes."""
