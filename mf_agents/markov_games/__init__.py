"""GERL_MG2 of Ni, Song, Zhang, Jin and Wang, in its three variants."""
