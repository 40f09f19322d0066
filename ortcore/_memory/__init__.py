"""Where bytes live: memories, devices, streams, copies and weights."""
