"""`find_lr`: the learning-rate range test."""
