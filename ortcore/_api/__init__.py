"""The classes and functions that `ortcore` exports."""
