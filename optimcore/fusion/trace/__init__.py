"""From a step function to a graph."""
