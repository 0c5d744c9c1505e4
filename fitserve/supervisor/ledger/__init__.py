"""Remember attempts between starts, so that no mistake is made twice."""

from fitserve.supervisor.ledger.rows import Baseline, Entry, Inheritance, Ledger, Scope

__all__ = ["Baseline", "Entry", "Inheritance", "Ledger", "Scope"]
