"""The one timer, the one comparison and the hardware floor."""
