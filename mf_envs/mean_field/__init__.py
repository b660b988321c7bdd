"""Mean-field models, their exact evaluation, model classes and environments."""
