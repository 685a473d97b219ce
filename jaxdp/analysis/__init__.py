"""What a policy does: simulated episodes, occupancy and stationary distributions."""
