"""Model elimination with a bridge model (Alg. 2 of Huang, Yardim and He), with one file for each form."""
