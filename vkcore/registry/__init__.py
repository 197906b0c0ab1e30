"""Finds plugins and holds the records that their hooks return."""
