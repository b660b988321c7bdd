"""The learners of Huang, Yardim and He, and the tools of their theory."""
