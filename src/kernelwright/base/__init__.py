"""Values that every layer shares: the hardware, the settings, errors and the store."""
