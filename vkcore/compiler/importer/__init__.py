"""Turns an ExportedProgram into a Graph, with its signature and the checks on its sizes."""
