"""Every module here adds itself to the table when `load_table` imports it."""
