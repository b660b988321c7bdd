"""The built-in mean-field games, a file per family."""
