"""What follows from one policy's Markov chain: its graph, its linear system and its visits."""
