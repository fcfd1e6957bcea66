"""Thin ART classes over the searches."""
