"""The line fit, the networks and their files."""
