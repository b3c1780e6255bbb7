"""What a blueprint can say: the catalogue of ops, the graph of steps, and its JSON."""
