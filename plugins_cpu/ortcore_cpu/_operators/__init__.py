"""The CPU's operators. Each module is a family, which adds its entries to the table on import.

`_table.COMMON` says when each is imported.
"""
