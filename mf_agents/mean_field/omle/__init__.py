"""Optimistic maximum likelihood (Alg. 1 of Huang, Yardim and He), with one file for each form."""
