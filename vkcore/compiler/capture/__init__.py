"""Turns a module into an ExportedProgram, and records what tracing assumed on the way."""
