"""The CPU's operators. Each module is a family, which adds its entries to the table on import.

`_table.FAMILIES` lists the modules, and says when each is imported.
"""
