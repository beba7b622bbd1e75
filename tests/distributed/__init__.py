"""Tests on real MPI ranks. `test_mpi.py` starts them, and `on_ranks/` holds what they run."""
