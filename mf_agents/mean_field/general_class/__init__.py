"""A general class of mean-field models, fitted to samples with nothing known but the sizes."""
