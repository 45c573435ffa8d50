"""Programs placed on a device: memory, parameters, runs and faults."""
