"""Results as plain data, with their tables, plots, pages and files."""
