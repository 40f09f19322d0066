# The CPU provider's native module.
