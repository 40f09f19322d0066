"""The patterns that ortcore_providers finds: normalisation, GELU, attention and layout."""

from ortcore_cpu._table import fuse
from ortcore_providers import STANDARD_REWRITES

fuse(*STANDARD_REWRITES, stage=0)
