"""Model classes: the sets of transitions among which a learner looks for the true ones."""
