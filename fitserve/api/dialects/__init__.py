"""One folder for each API that clients speak: its JSON, how it is read, how it is written, and its routes."""
