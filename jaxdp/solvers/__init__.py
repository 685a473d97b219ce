"""Algorithms for one MDP, and the one loop that runs them."""
