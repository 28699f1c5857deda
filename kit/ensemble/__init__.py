"""Choosing members, weighing them, and mixing their answers."""
