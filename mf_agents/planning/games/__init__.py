"""Planning in Markov games, on the true model or on one estimated from counts."""
