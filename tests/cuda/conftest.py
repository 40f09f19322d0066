import os

# Those tests need a process with a device: see test_provider.py and the Makefile.
collect_ignore = [] if "ORTCORE_TEST_CUDA" in os.environ else ["device"]
