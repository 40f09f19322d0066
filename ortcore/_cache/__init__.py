"""`session.cache_dir`: prepared graphs and packed weights, shared between processes."""

from ortcore._cache.load import CachedLoad

__all__ = ["CachedLoad"]
