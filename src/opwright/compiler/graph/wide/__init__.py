"""Values too wide to store, such as the T x T scores of attention, are computed in tiles."""
