"""Finds plugins and collects what their hooks return."""
