"""Parameters: the forms they come in, and how they are read, checked and written."""
