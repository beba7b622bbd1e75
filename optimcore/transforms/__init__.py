"""The mathematics of the rules: pure array-API code, one family a file."""
