"""The built-in Markov games, a file per family."""
