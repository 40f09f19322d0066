"""Where data is stored: devices, their memories and streams, copies, and weights."""
