"""The mean-field game of dynamic routing on a road network, as OpenSpiel defines it."""
