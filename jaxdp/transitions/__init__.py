"""How transition probabilities are stored or computed: one interface, and a file for each way."""
