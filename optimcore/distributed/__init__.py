"""Optimizers that are spread over the ranks of an MPI job. Importing its modules starts MPI."""
