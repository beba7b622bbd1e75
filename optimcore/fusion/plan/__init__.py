"""From a graph to passes over memory."""
