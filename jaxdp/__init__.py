"""Dynamic programming for finite Markov decision processes, with true error bounds."""
