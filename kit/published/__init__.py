"""The winners' networks, and the conversion of their checkpoints."""
