"""The mathematics: pure transformations of updates, one family a file."""
