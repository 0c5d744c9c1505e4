"""Start workers, drive load attempts, replay requests and keep the ledger."""
