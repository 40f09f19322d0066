"""`ortcore diff`: the first node at which a provider departs from a trusted one."""

from ortcore._tools.diff.search import Finding, Search, Verdict
from ortcore._tools.diff.token_ids import token_ids
from ortcore._tools.diff.trials import ProviderChoice, Trials, other_values

__all__ = ["Finding", "ProviderChoice", "Search", "Trials", "Verdict", "other_values", "token_ids"]
