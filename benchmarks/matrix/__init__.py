"""The pairwise test of features."""
