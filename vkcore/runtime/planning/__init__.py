"""Plans a partition at one set of shapes: its dispatches, their order, and their memory."""
