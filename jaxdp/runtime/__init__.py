"""How a batch meets the hardware: the host driver, schedules, devices and checkpoints."""
