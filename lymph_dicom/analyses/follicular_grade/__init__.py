"""Follicular lymphoma graded as in FLAGS, after Fauzi et al. 2015."""
