"""Traces the patterns that plugins give, finds them in a graph, and replaces them."""
