"""Protocols, reports, warnings and plots."""
