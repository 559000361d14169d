"""What a device can really do, found by experiment. docs/probe.md gives the methods."""
