"""Every module here is imported when a backend is first opened, and adds itself to the table."""
