"""Read a log, and name why the engine or the server failed. Nothing here does I/O.

1. Find the messages: `scan.py` searches for those in `rules/`, `unknown_errors.py` for errors that no rule knows, and
   `own_log.py` for fitserve's own lines.
2. Name the cause: `incidents.py`. The supervisor needs no more than this.
3. Explain it: `explanation.py`, with the texts in `advice.py`.
"""
