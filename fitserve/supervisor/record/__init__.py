"""What is kept of all that happens to a model: its snapshot, the log and the ledger's rows."""
