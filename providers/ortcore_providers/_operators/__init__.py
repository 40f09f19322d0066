"""What is known of each operator, whichever device runs it.

`families` holds one type and shape rule for each operator, and `index` finds it. A rule works on
sizes that are numbers or symbols. Kernel tables and `host` evaluation give it numbers. The loader,
the simplifier and the rewrites give it symbols, through `analysis`.
"""
