"""Particles -> light in layered ice -> triggered pulses -> a folder in the competition's layout."""
