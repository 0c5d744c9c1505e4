"""Remember attempts between starts, so that no mistake is made twice."""

from fitserve.supervisor.ledger.rows import Entry, Inheritance, Ledger, Scope

__all__ = ["Entry", "Inheritance", "Ledger", "Scope"]
