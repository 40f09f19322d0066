"""What is known of each operator, whichever device runs it."""
