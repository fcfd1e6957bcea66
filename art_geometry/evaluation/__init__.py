"""Protocols, the state of a run, and the reasons to doubt a figure."""
