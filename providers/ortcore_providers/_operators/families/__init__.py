"""One module for each family of operators. `index` imports each when it is first needed."""
