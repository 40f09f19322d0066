"""`ortcore diff`: the first node at which a provider departs from a trusted one."""

from ortcore._tools.diff.search import Finding, Search, Verdict
from ortcore._tools.diff.trials import Side, Trials

__all__ = ["Finding", "Search", "Side", "Trials", "Verdict"]
