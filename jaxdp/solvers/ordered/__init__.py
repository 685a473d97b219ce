"""The expected total reward of one concrete model, found one component of its graph at a time."""
